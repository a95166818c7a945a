#ifndef FOVEAL_EXPORT_H
#define FOVEAL_EXPORT_H

#if defined(_WIN32) && defined(FOVEAL_BUILDING)
#define FOVEAL_API __declspec(dllexport)
#elif defined(_WIN32)
#define FOVEAL_API __declspec(dllimport)
#else
#define FOVEAL_API __attribute__((visibility("default")))
#endif

#endif
