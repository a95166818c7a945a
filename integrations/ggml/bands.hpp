// Cuts the queries into calls, each in the form that suits its part of the mask.
#pragma once

#include <vector>

#include "mask.hpp"

namespace foveal::ggml {

/// The bands of all sequences, or none if the ranges serve all queries well in one call. `group`
/// is the heads for each key head, and `planes` those of a bias.
std::vector<Band> cut_into_bands(const MaskReader& masks, int64_t group, int64_t planes);

}  // namespace foveal::ggml
