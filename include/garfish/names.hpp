#pragma once

#include <array>
#include <string_view>

// The words for enumerators in the command line, Python and the TensorRT plugins, in the order of their
// numbers.

namespace garfish {

inline constexpr auto zero_kind_names = std::to_array<std::string_view>({"symmetric", "point", "offset"});
inline constexpr auto input_rounding_names = std::to_array<std::string_view>(
    {"none", "fp8_static", "fp8_per_token", "fp8_per_group", "nvfp4", "fp8_per_group_pow2"});
inline constexpr auto activation_names =
    std::to_array<std::string_view>({"none", "silu", "gelu", "gelu_tanh", "relu", "relu2"});
inline constexpr auto quantize_method_names = std::to_array<std::string_view>({"absmax", "minmax", "search"});

}  // namespace garfish
