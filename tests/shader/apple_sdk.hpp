// The few names of Apple's SDK that metal-cpp's headers mention, so that they parse on Linux.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define TARGET_OS_OSX 1
#define __MAC_OS_X_VERSION_MIN_REQUIRED 140000

struct objc_object {};
using id = objc_object*;
using SEL = struct objc_selector*;
using Class = struct objc_class*;
extern "C" {
void objc_msgSend();
void objc_msgSend_fpret();
void objc_msgSend_stret();
Class objc_lookUpClass(const char* name);
void* objc_getProtocol(const char* name);
SEL sel_registerName(const char* name);
}

using CFTimeInterval = double;
using CFTypeRef = const void*;
using IOSurfaceRef = struct IOSurface*;
using dispatch_data_t = struct dispatch_data*;
using dispatch_queue_t = struct dispatch_queue*;
using kern_return_t = int;
using task_id_token_t = unsigned;
