// The instructions beyond NEON that the CPU offers. 64-bit Arm only.
#pragma once

namespace foveal::platform {

/// Each includes the ones before it: FEAT_DotProd, FEAT_FHM and FEAT_BF16.
bool has_arm_dot();
bool has_arm_f16();
bool has_arm_bf16();

}  // namespace foveal::platform
