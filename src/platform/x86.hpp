// The instruction sets that both the CPU and the operating system offer. x86-64 only.
#pragma once

namespace foveal::platform {

/// Each includes the extensions that Highway's target of that name compiles for.
bool has_ssse3();
bool has_avx2();
bool has_avx512();

bool has_avxvnni();
bool has_avx512vbmi();
bool has_avx512vnni();
bool has_avx512bf16();
/// On Linux this also asks for leave to use the tiles.
bool has_amx();

bool is_amd();

}  // namespace foveal::platform
