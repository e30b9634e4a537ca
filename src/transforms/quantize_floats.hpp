#pragma once

#include <cstdint>

#include "garfish/quantize.hpp"

namespace garfish::detail {

/// Whether NVFP4 weights get a global scale, as their `channel_scale`.
enum class GlobalScale : std::uint8_t { none, fitted };

[[noreturn]] void fail_not_finite(std::int64_t channel, std::int64_t input);

/// Whether one scale serves all of a layer's weights, by itself or above those of the groups.
constexpr bool has_tensor_scale(const Scheme& scheme) {
  return scheme.weight_type == WeightType::nvfp4 ||
         (scheme.group_outputs == Scheme::all_outputs && scheme.group_size == Scheme::whole_row);
}

/// Waits. The result is not finite if any element is not.
float largest_magnitude(const ConstMatrix& dense, Stream stream);

/// `quantize` for FP8 and FP4, whose arguments have been checked. A scale for the whole tensor also covers
/// `shared_magnitude`, so that layers can share it.
Weights quantize_floats(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method,
                        GlobalScale global_scale, Stream stream, float shared_magnitude = 0,
                        const float* importance = nullptr);

}  // namespace garfish::detail
