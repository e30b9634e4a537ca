#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/float16.hpp"
#include "core/host_device.hpp"
#include "garfish/quantize.hpp"

// The quantizer's arithmetic, as docs/quantizer.md states it. Devices agree bit for bit because every
// operation is IEEE's, so no file that includes this may let its compiler fuse a multiply with an add.

// Marks a short loop over arrays. A GPU must unroll it to keep them in registers, while GCC only vectorizes a
// loop that it has not unrolled first.
#ifdef __CUDA_ARCH__
#define GARFISH_LANE_LOOP _Pragma("unroll")
#elif defined(__CUDACC__) || defined(__clang__)
#define GARFISH_LANE_LOOP
#else
#define GARFISH_LANE_LOOP _Pragma("GCC unroll 1")
#endif

// Marks a loop with a long body, whose copies would not fit a GPU's instruction cache.
#ifdef __CUDA_ARCH__
#define GARFISH_ROLLED_LOOP _Pragma("unroll 1")
#else
#define GARFISH_ROLLED_LOOP
#endif

namespace garfish::detail {

struct Range {
  float low;
  float high;
};

/// To the nearest integer, with ties away from zero. Adding a full half would carry 0.49999997 up to 1.
GARFISH_HOST_DEVICE int round_away(float value) {
  constexpr float just_below_half = 0x1.FFFFFEp-2F;
  return static_cast<int>(value + std::copysign(just_below_half, value));
}

/// Unlike `std::clamp`, which deals in references, this vectorizes.
GARFISH_HOST_DEVICE float clamped(float value, float least, float most) {
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(value, least), most);
#else
  const float raised = value > least ? value : least;
  return raised < most ? raised : most;
#endif
}

template <class Narrow>
GARFISH_HOST_DEVICE float rounded_up(float magnitude) {
  Narrow narrow = Narrow::from(magnitude);
  if (narrow.to_float() < magnitude) ++narrow.bits;
  return narrow.to_float();
}

/// Rounds a scale up to f32, f16 or bf16. Rounded down, it would clip the largest weight, or become 0 in f16.
GARFISH_HOST_DEVICE float round_up_to(DType dtype, float scale) {
  if (dtype == DType::f16) return rounded_up<Half>(scale);
  return dtype == DType::bf16 ? rounded_up<BFloat16>(scale) : scale;
}

/// Under a scale of 0, every quotient is 0.
GARFISH_HOST_DEVICE float divisor_for(float scale) {
  return scale > 0 ? scale : std::numeric_limits<float>::infinity();
}

/// The values that one group's codes stand for: level * scale + offset, where a level is a code less `zero`.
struct Grid {
  float scale;    ///< As it is stored.
  float divisor;  ///< What weights are divided by. Infinite if they all get level 0.
  float offset;
  float zero;

  [[nodiscard]] GARFISH_HOST_DEVICE int nearest_level(float quotient, float max_code) const {
    return round_away(clamped(quotient, -zero, max_code - zero));
  }

  [[nodiscard]] GARFISH_HOST_DEVICE int level(float weight, float max_code) const {
    return nearest_level((weight - offset) / divisor, max_code);
  }

  friend constexpr bool operator==(const Grid&, const Grid&) = default;
};

/// Fits grids to ranges.
struct GridRule {
  Scheme scheme;
  DType scale_dtype;

  [[nodiscard]] constexpr float max_code() const { return 2 * middle_code() - 1; }
  [[nodiscard]] constexpr float middle_code() const {
    return static_cast<float>(1 << (scheme.weight_bits() - 1));
  }

  /// The grid of `absmax` or `minmax`, whichever suits the scheme.
  [[nodiscard]] GARFISH_HOST_DEVICE Grid unclipped(Range range) const {
    return scheme.zero_kind == ZeroKind::symmetric ? absmax(std::max(-range.low, range.high))
                                                   : covering(range);
  }

  /// As in the wi4a16 operator, weights are divided by the scale before it is rounded.
  [[nodiscard]] GARFISH_HOST_DEVICE Grid absmax(float magnitude) const {
    const float scale = std::fabs(magnitude) / (middle_code() - 1);
    return {.scale = round_to(scale_dtype, scale),
            .divisor = divisor_for(scale),
            .offset = 0,
            .zero = middle_code()};
  }

  /// A grid that, as stored, comes within half a step of every value in the range.
  [[nodiscard]] GARFISH_HOST_DEVICE Grid covering(Range range) const {
    if (scheme.zero_kind == ZeroKind::point) {
      const float low = std::min(range.low, 0.0F);
      Grid grid = with_step(step_between(low, std::max(range.high, 0.0F), max_code()), 0);
      grid.zero = static_cast<float>(round_away(std::min(-low / grid.divisor, max_code())));
      return grid;
    }
    float offset = 0;
    if (scheme.zero_kind == ZeroKind::offset) {
      const float step = step_between(range.low, range.high, max_code());
      // Measured from the top of the range. The middle is less than half of the range from there, so this
      // cannot overflow.
      offset = round_to(scale_dtype, range.high - (middle_code() - 1) * step) + 0.0F;
    }
    return with_step(std::max(step_between(range.low, offset, middle_code()),
                              step_between(offset, range.high, middle_code() - 1)),
                     offset);
  }

 private:
  static GARFISH_HOST_DEVICE float step_between(float low, float high, float steps) {
    const float width = high - low;
    return std::isfinite(width) ? width / steps : high / steps - low / steps;
  }

  [[nodiscard]] GARFISH_HOST_DEVICE Grid with_step(float step, float offset) const {
    const float scale = round_up_to(scale_dtype, std::fabs(step));
    return {.scale = scale, .divisor = divisor_for(scale), .offset = offset, .zero = middle_code()};
  }
};

}  // namespace garfish::detail
