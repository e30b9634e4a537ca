#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "core/random.hpp"
#include "core/sizes.hpp"
#include "weights/view.hpp"

// The definition of a layer's result, in float64, and the error bound of docs/numerics.md.
// Nothing here knows the packed layout.

namespace garfish::detail {

struct Expectation {
  double value;
  double bound;
  /// The root of the sum of the squared terms: the size of such an output when inputs have random signs.
  double typical;
};

/// The largest relative error of an operand as a tactic multiplies it. Tensor cores may truncate to tf32.
constexpr double operand_roundoff(const Scheme& scheme, DType activation_dtype) {
  return scheme.weight_type == WeightType::tf32 ? 0x1p-10 : unit_roundoff(activation_dtype);
}

GARFISH_HOST_DEVICE Expectation expect_output(const WeightsView& weights, const ConstMatrix& x, float alpha,
                                              std::int64_t token, std::int64_t channel) {
  double sum = 0;
  double magnitudes = 0;
  double squares = 0;
  double activations = 0;
  double largest_scale = 0;
  std::int64_t input = 0;
  for (std::int64_t group = 0; group < weights.groups(); ++group) {
    const double scale = weights.scale(channel, group);
    const double offset = weights.offset(channel, group);
    const int zero = weights.zero_point(channel, group);
    largest_scale = std::fmax(largest_scale, std::fmax(std::fabs(scale), std::fabs(offset)));
    const std::int64_t end =
        group + 1 < weights.groups() ? input + weights.scheme.group_size : weights.inputs();
    for (; input < end; ++input) {
      float activation = load_float(x, token, input);
      if (weights.pre_scale.data != nullptr) {
        activation = round_to(x.dtype, activation * load_float(weights.pre_scale, 0, input));
      }
      const double scaled = weights.level(channel, input, zero) * scale;
      const double magnitude = std::fabs(activation) * (std::fabs(scaled) + std::fabs(offset));
      sum += activation * (scaled + offset);
      magnitudes += magnitude;
      squares += magnitude * magnitude;
      activations += std::fabs(activation);
    }
  }

  const bool is_half = x.dtype == DType::f16;
  const double unit = unit_roundoff(x.dtype);
  const double operand_unit = operand_roundoff(weights.scheme, x.dtype);
  const double bias = weights.bias_of(channel);
  const double value = alpha * sum + bias;
  const double rounded_operands = (2 + operand_unit) * operand_unit * magnitudes;
  const double underflow =
      largest_scale *
      (is_half ? 0x1p-28 * activations : 0x1p-116 * (activations + static_cast<double>(weights.inputs())));
  // Tensor cores truncate, so an addition in f32 can lose a whole last place.
  const double additions = static_cast<double>(weights.inputs() + 8) * 0x1p-23 * magnitudes;
  const double unrounded =
      std::fabs(alpha) * (rounded_operands + underflow + additions) + 0x1p-23 * std::fabs(bias);
  const double smallest_normal = is_half ? 0x1p-14 : 0x1p-126;
  return {.value = value,
          .bound = unrounded + unit * (std::fabs(value) + unrounded + smallest_normal),
          .typical = std::sqrt(squares * alpha * alpha + bias * bias) + smallest_normal};
}

/// Cuts the outputs, in row-major order, into runs, and picks one from each. Runs of 1 pick them all.
struct OutputSample {
  std::int64_t total;
  std::int64_t run_length;

  [[nodiscard]] constexpr std::int64_t count() const { return ceil_div(total, run_length); }
  /// Errors are summarized in this many parts.
  [[nodiscard]] constexpr std::int64_t batches() const { return std::min<std::int64_t>(count(), 16384); }
  [[nodiscard]] constexpr std::int64_t begin(std::int64_t run) const { return run * run_length; }
  [[nodiscard]] constexpr std::int64_t end(std::int64_t run) const { return std::min(begin(run + 1), total); }
  [[nodiscard]] constexpr std::int64_t pick(std::int64_t run) const {
    return begin(run) + static_cast<std::int64_t>(random_bits(0, run) >> 1) % (end(run) - begin(run));
  }
};

struct ExpectOutputs {
  WeightsView weights;
  ConstMatrix x;
  float alpha;
  OutputSample sample;
  Expectation* expectations;

  [[nodiscard]] constexpr std::int64_t count() const { return sample.count(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t run) const {
    const std::int64_t output = sample.pick(run);
    expectations[run] =
        expect_output(weights, x, alpha, output / weights.outputs(), output % weights.outputs());
  }
};

/// The errors of a batch of sampled outputs.
struct ErrorSummary {
  double worst_fraction_of_bound = 0;
  double squared_errors = 0;
  double squared_typical = 0;
};

/// Compares y with its expectations. An output that no sample picked fails only if it is NaN, as y is before
/// a run, while the picked one beside it is rightly finite.
struct SummarizeErrors {
  ConstMatrix y;
  OutputSample sample;
  const Expectation* expectations;
  ErrorSummary* summaries;

  [[nodiscard]] constexpr std::int64_t count() const { return sample.batches(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t batch) const {
    constexpr double failure = std::numeric_limits<double>::infinity();
    ErrorSummary summary;
    double& worst = summary.worst_fraction_of_bound;
    for (std::int64_t run = batch; run < sample.count(); run += count()) {
      const Expectation expected = expectations[run];
      const float actual = output(sample.pick(run));
      if (!std::isfinite(actual) || !std::isfinite(expected.value)) {
        if (!is_rightly_not_finite(actual, expected)) worst = failure;
        continue;
      }
      const double error = std::fabs(actual - expected.value);
      worst = std::fmax(worst, error / expected.bound);
      summary.squared_errors += error * error;
      summary.squared_typical += expected.typical * expected.typical;
      for (std::int64_t other = sample.begin(run); other < sample.end(run); ++other) {
        if (std::isnan(output(other))) worst = failure;
      }
    }
    summaries[batch] = summary;
  }

 private:
  [[nodiscard]] GARFISH_HOST_DEVICE float output(std::int64_t index) const {
    return load_float(y, index / y.columns, index % y.columns);
  }

  [[nodiscard]] GARFISH_HOST_DEVICE bool is_rightly_not_finite(float actual,
                                                               const Expectation& expected) const {
    if (!std::isfinite(expected.value)) return !std::isfinite(actual);
    const double farthest = expected.value + std::copysign(expected.bound, static_cast<double>(actual));
    return actual == round_to(y.dtype, static_cast<float>(farthest));
  }
};

}  // namespace garfish::detail
