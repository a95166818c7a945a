#include "platform/arm.hpp"

#ifdef __aarch64__

#ifdef __linux__
#include <sys/auxv.h>
#endif

namespace foveal::platform {

#ifdef __linux__
// Older C libraries have no names for these.
constexpr unsigned long kHwcapDot = 1UL << 20;
constexpr unsigned long kHwcapFhm = 1UL << 23;
constexpr unsigned long kHwcap2Bf16 = 1UL << 14;

bool has_arm_dot() { return (getauxval(AT_HWCAP) & kHwcapDot) != 0; }
bool has_arm_f16() { return has_arm_dot() && (getauxval(AT_HWCAP) & kHwcapFhm) != 0; }
bool has_arm_bf16() { return has_arm_f16() && (getauxval(AT_HWCAP2) & kHwcap2Bf16) != 0; }
#else
// Every Arm Mac has the first two. Its bf16 products are left unused, as they may be slower than
// f32.
#ifdef __APPLE__
constexpr bool kIsMac = true;
#else
constexpr bool kIsMac = false;
#endif

bool has_arm_dot() { return kIsMac; }
bool has_arm_f16() { return kIsMac; }
bool has_arm_bf16() { return false; }
#endif

}  // namespace foveal::platform

#endif
