#pragma once

#include "foveal/attention.hpp"
#include "foveal/backward.hpp"
#include "foveal/block_mask.hpp"
#include "foveal/cache.hpp"
#include "foveal/context.hpp"
#include "foveal/devices.hpp"
#include "foveal/doctor.hpp"
#include "foveal/error.hpp"
#include "foveal/settings.hpp"
#include "foveal/step.hpp"
#include "foveal/tensor.hpp"
#include "foveal/tuning.hpp"
