#pragma once

#include <cmath>
#include <cstdint>

#include "core/elements.hpp"
#include "core/float8.hpp"
#include "core/host_device.hpp"
#include "core/sizes.hpp"
#include "garfish/linear.hpp"
#include "garfish/scheme.hpp"

// What each `InputRounding` does to activations. Every back end and the reference round with these.

namespace garfish::detail {

inline constexpr int fp8_group_inputs = 128;
inline constexpr int nvfp4_group_inputs = 16;

constexpr bool rounds_to_fp8(InputRounding rounding) {
  return rounding != InputRounding::none && rounding != InputRounding::nvfp4;
}

constexpr bool has_fp8_groups(InputRounding rounding) {
  return rounding == InputRounding::fp8_per_group || rounding == InputRounding::fp8_per_group_pow2;
}

/// Whether `Weights::input_scale` counts. Packing folds it into each channel's factor.
constexpr bool uses_input_scale(InputRounding rounding) {
  return rounding == InputRounding::fp8_static || rounding == InputRounding::nvfp4;
}

/// Consecutive activations of a row of `inputs` that share a grid.
constexpr std::int64_t rounding_group(InputRounding rounding, std::int64_t inputs) {
  if (has_fp8_groups(rounding)) return fp8_group_inputs;
  return rounding == InputRounding::nvfp4 ? nvfp4_group_inputs : inputs;
}

/// For a positive number that is not subnormal.
GARFISH_HOST_DEVICE float round_up_to_power_of_two(float value) {
  return float_from_bits((bits_of(value) + 0x7FFFFF) & 0x7F800000);
}

/// The values that a group of activations is rounded to: `level * scale`, times the input scale if that
/// counts.
struct InputGrid {
  float divisor = 1;
  float scale = 1;

  /// `largest` is the group's largest magnitude, leaving out any NaN.
  static GARFISH_HOST_DEVICE InputGrid of(InputRounding rounding, float largest, float input_scale) {
    if (rounding == InputRounding::fp8_static) return {.divisor = input_scale};
    if (rounding == InputRounding::nvfp4) {
      const float scale = E4m3::from(largest / E2m1::largest / input_scale).to_float();
      return {.divisor = std::fmax(scale * input_scale, 0x1p-126F), .scale = scale};
    }
    float scale = std::fmax(largest / E4m3::largest, 0x1p-126F);
    if (rounding == InputRounding::fp8_per_group_pow2) scale = round_up_to_power_of_two(scale);
    return {.divisor = scale, .scale = scale};
  }

  /// NaN stays NaN.
  [[nodiscard]] GARFISH_HOST_DEVICE float level(InputRounding rounding, float activation) const {
    const float quotient = activation / divisor;
    if (rounds_to_fp8(rounding)) return E4m3::from(quotient).to_float();
    return std::isnan(quotient) ? quotient : E2m1::from(quotient).to_float();
  }
};

/// The index of a row's NVFP4 scale for `group`, when scales lie in tiles of 128 rows by 4 groups.
constexpr std::int64_t swizzled_scale_index(std::int64_t row, std::int64_t group, std::int64_t groups) {
  const std::int64_t tile = row / 128 * ceil_div(groups, 4) + group / 4;
  return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4;
}

/// The scales that come with an x that is rounded already.
struct GivenScales {
  ConstMatrix scales;
  bool swizzled = false;

  static GivenScales of(const ForwardOptions& options) {
    return {options.input_scales, options.swizzled_scales};
  }

  /// As `InputGrid::scale`. Static FP8 has none, which counts as 1.
  [[nodiscard]] GARFISH_HOST_DEVICE float operator()(std::int64_t token, std::int64_t group) const {
    if (scales.data == nullptr) return 1;
    return load_float(
        scales.data, scales.dtype,
        swizzled ? swizzled_scale_index(token, group, scales.columns) : element_index(scales, token, group));
  }
};

}  // namespace garfish::detail
