#pragma once

#include <cstdint>
#include <string_view>

#include "checkpoint/imported_layer.hpp"
#include "checkpoint/json.hpp"

// What several importers need.

namespace garfish::detail {

[[noreturn]] void refuse(const Json& setting, std::string_view what);
/// Refuses any choice but the usual one.
void expect_choice(const Json& setting, std::string_view usual);
/// Refuses widths other than 4 and 8.
WeightType integer_type(const Json& bits);
/// A number of inputs, or -1 for a whole row.
std::int32_t read_group_size(const Json& size);
/// The scheme of FP8 in blocks of [outputs, inputs], or of "OUTPUTSxINPUTS".
Scheme read_fp8_blocks(const Json& sizes);

inline constexpr Scheme fp8_per_tensor{
    .weight_type = WeightType::fp8, .group_size = Scheme::whole_row, .group_outputs = Scheme::all_outputs};

/// A layer whose `weight` has a byte for each code, of E4M3 or I8, beside `scales_part`.
ImportedLayer import_bytes(LayerTensors& tensors, const Scheme& scheme,
                           std::string_view scales_part = "weight_scale");

/// A layer of NVFP4 or MXFP4, without its global scale: `codes_part` has two inputs in each byte.
ImportedLayer import_fp4(LayerTensors& tensors, WeightType type, std::string_view codes_part);

}  // namespace garfish::detail
