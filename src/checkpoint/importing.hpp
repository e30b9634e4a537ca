#pragma once

#include <string_view>

#include "checkpoint/imported_layer.hpp"

// Layers that several producers store alike.

namespace garfish::detail {

/// A layer whose `weight` has a byte for each code, of E4M3 or I8, beside `scales_part`.
ImportedLayer import_bytes(LayerTensors& tensors, const Scheme& scheme,
                           std::string_view scales_part = "weight_scale");

/// A layer of NVFP4 or MXFP4, without its global scale: `codes` has two inputs in each byte.
ImportedLayer import_fp4(LayerTensors& tensors, WeightType type, const StoredTensor& codes,
                         std::string_view scales_part = "weight_scale");

}  // namespace garfish::detail
