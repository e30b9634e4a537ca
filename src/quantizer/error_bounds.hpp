#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "core/host_device.hpp"
#include "quantizer/dense_group.hpp"
#include "quantizer/grid.hpp"

// The squared error that a grid leaves in a group of weights. The exact sum is slow, so the search mostly
// works from bounds. Devices may find other bounds, but all of them hold, so all lead to the same choice.

namespace garfish::detail {

struct ErrorBounds {
  double least;
  double most;
};

/// In f64, where no square of an f32 overflows or vanishes.
template <class Group>
GARFISH_HOST_DEVICE double exact_error(const Group& weights, Grid grid, float max_code) {
  const auto level_of = weights.encoder(grid, max_code);
  double sum = 0;
  GARFISH_ROLLED_LOOP
  for (int start = 0; start < weights.size; start += run_inputs) {
    const WeightRun<float> run = weights.run_at(start);
    GARFISH_LANE_LOOP
    for (int index = 0; index < run_inputs; ++index) {
      if (index >= weights.count_at(start)) break;
      const double error = level_of(run[index]) * double{grid.scale} + grid.offset - run[index];
      sum +=
          weights.importance == nullptr ? error * error : error * error * weights.importance[start + index];
    }
  }
  return sum;
}

/// Estimates the errors of several grids in f32, in units of each grid's step. A CPU gives each a vector
/// lane.
class ErrorEstimates {
 public:
  static constexpr int grids = 8;

  template <class Group>
  GARFISH_HOST_DEVICE ErrorEstimates(const Group& weights, const std::array<Grid, grids>& all,
                                     const GridRule& rule)
      : max_code_(rule.max_code()), runs_(weights.size / run_inputs) {
    GridLanes lanes;
    GARFISH_LANE_LOOP
    for (int trial = 0; trial < grids; ++trial) {
      lanes.offsets[trial] = rule.scheme.zero_kind == ZeroKind::offset ? all[trial].offset : 0;
      lanes.reciprocals[trial] = 1 / all[trial].scale;
      lanes.slopes[trial] = lanes.reciprocals[trial] * (1 / max_code_);
      lanes.origins[trial] = all[trial].zero * (1 / max_code_);
      lanes.spaced_zeros[trial] = spacer + all[trial].zero;
    }
    Lanes sums{};
    GARFISH_ROLLED_LOOP
    for (int start = 0; start < weights.size; start += run_inputs) {
      const int count = weights.count_at(start);
      const float* importance = weights.importance == nullptr ? nullptr : weights.importance + start;
      // The usual case gets code of its own, in which the factors are constants.
      if (count == run_inputs && importance == nullptr) {
        add(weights.run_at(start), lanes, sums, [](int) { return 1.0F; });
      } else {
        add(weights.run_at(start), lanes, sums, [&](int index) {
          if (index >= count) return 0.0F;
          return importance == nullptr ? 1 : importance[index];
        });
      }
    }
    sums_ = sums;
    // Each weight's computed error is off by less than 16 rounding errors of the largest code. That holds
    // even if the weight lies halfway between two codes and gets the other one. By the triangle inequality,
    // the norm of the errors is off by at most the norm of those deviations.
    slack_ = 16 * rounding * max_code_ * std::sqrt(importance_);
  }

  /// For a grid that divides by its scale. Either bound is NaN or infinite where f32 cannot tell.
  [[nodiscard]] GARFISH_HOST_DEVICE ErrorBounds bounds(int trial, const Grid& grid) const {
    const float norm = std::sqrt(sums_[trial]);
    const float slack =
        slack_ + rounding * static_cast<float>(runs_ + 2 * run_inputs) * norm;  // Sums round too.
    const double least = double{grid.scale} * (norm < slack ? 0 : norm - slack);
    const double most = double{grid.scale} * (norm + slack);
    return {least * least, most * most};
  }

 private:
  using Lanes = std::array<float, grids>;

  static constexpr float rounding = 0x1p-24F;
  /// Floats from here on are integers, so adding it rounds.
  static constexpr float spacer = 0x1p23F;

  struct GridLanes {
    Lanes offsets;
    Lanes reciprocals;
    // These two map the range of the codes to [0, 1], to which a GPU clamps for free.
    Lanes slopes;
    Lanes origins;
    Lanes spaced_zeros;
  };

  template <class Factor>
  GARFISH_HOST_DEVICE void add(const WeightRun<float>& run, const GridLanes& lanes, Lanes& totals,
                               const Factor& factor_at) {
    Lanes sums{};
    float factors = 0;
    GARFISH_LANE_LOOP
    for (int index = 0; index < run_inputs; ++index) {
      const float factor = factor_at(index);
      factors += factor;
      GARFISH_LANE_LOOP
      for (int trial = 0; trial < grids; ++trial) {
        const float weight = run[index] - lanes.offsets[trial];
        const float place = saturated(multiply_add(weight, lanes.slopes[trial], lanes.origins[trial]));
        const float level = multiply_add(place, max_code_, spacer) - lanes.spaced_zeros[trial];
        const float error = multiply_add(weight, lanes.reciprocals[trial], -level);
        sums[trial] = multiply_add(error * factor, error, sums[trial]);
      }
    }
    GARFISH_LANE_LOOP
    for (int trial = 0; trial < grids; ++trial) totals[trial] += sums[trial];
    importance_ += factors;
  }

  static GARFISH_HOST_DEVICE float multiply_add(float one, float other, float addend) {
#ifdef __CUDA_ARCH__
    return fmaf(one, other, addend);
#else
    return one * other + addend;
#endif
  }

  static GARFISH_HOST_DEVICE float saturated(float value) {
#ifdef __CUDA_ARCH__
    return __saturatef(value);
#else
    return clamped(value, 0, 1);
#endif
  }

  float max_code_;
  int runs_;
  /// The sum of the factors. It starts above 0, so that the slack covers squares that underflow.
  float importance_ = 0x1p-60F;
  float slack_ = 0;
  Lanes sums_{};
};

}  // namespace garfish::detail
