#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/random.hpp"
#include "core/sizes.hpp"
#include "reference/reference.hpp"
#include "weights/finish.hpp"

// The jobs that compare a layer's outputs, or a sample of them, with the reference.

namespace garfish::detail {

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
  const RoundedInput* rounded;  ///< Null unless the scheme rounds activations.
  DType activation_dtype;
  DType output_dtype;
  float alpha;
  Finish finish;  ///< Only its settings are used, and none of its arithmetic.
  OutputSample sample;
  Expectation* expectations;

  [[nodiscard]] constexpr std::int64_t count() const { return sample.count(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t run) const {
    const std::int64_t columns = weights.outputs() / (finish.halves == Halves::gated ? 2 : 1);
    const std::int64_t token = sample.pick(run) / columns;
    const std::int64_t column = sample.pick(run) % columns;
    Expectation expected = output_at(token, column);
    if (finish.halves == Halves::gated) {
      expected =
          rounded_to(output_dtype, expect_gate(finish.formula, expected, output_at(token, columns + column)));
    } else if (finish.formula.activation != Activation::none) {
      expected = rounded_to(output_dtype, expect_activation(finish.formula, expected));
    }
    if (finish.residual.data != nullptr)
      expected = rounded_to(output_dtype, expect_sum(expected, load_float(finish.residual, token, column)));
    expectations[run] = expected;
  }

 private:
  /// It is rounded even where an activation follows, since cuBLASLt stores it first.
  [[nodiscard]] GARFISH_HOST_DEVICE Expectation output_at(std::int64_t token, std::int64_t output) const {
    const TermSums terms(weights, activation_dtype, x, rounded, token, output);
    return rounded_to(output_dtype, expect_output(weights, activation_dtype, terms, alpha, output));
  }
};

/// The errors of a batch of sampled outputs.
struct ErrorSummary {
  double worst_fraction_of_bound = 0;
  double squared_errors = 0;
  double squared_typical = 0;
};

/// Compares y with its expectations. Outputs that are not sampled are only checked for having been written. y
/// is filled with NaN before a call, so one fails if it is NaN while the sampled output of its run is rightly
/// finite.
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
