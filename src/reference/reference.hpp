#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "core/sizes.hpp"
#include "formats/input_rounding.hpp"
#include "reference/fast_rounding.hpp"
#include "weights/view.hpp"

// The definition of a layer's result, in float64, and the error bound of docs/numerics.md.
// Nothing here knows the packed layout. For `WeightType::int4_fast` this is the result with rounded weights;
// the other result that such a layer may give is that of `WeightType::int4`.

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

/// x times the pre-scale, at a position.
GARFISH_HOST_DEVICE float activation_at(const WeightsView& weights, const ConstMatrix& x, std::int64_t token,
                                        std::int64_t position) {
  const std::int64_t input = weights.input_at(position);
  if (input < 0) return 0;
  const float value = load_float(x, token, input);
  if (weights.pre_scale.data == nullptr) return value;
  return round_to(x.dtype, value * load_float(weights.pre_scale, 0, input));
}

/// An activation that a scheme has rounded is `level * scale`.
struct RoundedInput {
  float level;
  float scale;  ///< Without the input scale.
};

/// Writes an [M,P] matrix of `RoundedInput`s, a group at a time.
struct RoundInputs {
  WeightsView weights;
  ConstMatrix x;
  GivenScales given_scales;
  RoundedInput* rounded;

  [[nodiscard]] constexpr std::int64_t group_inputs() const {
    return rounding_group(weights.scheme.input_rounding, weights.positions());
  }
  [[nodiscard]] constexpr std::int64_t groups() const {
    return ceil_div(weights.positions(), group_inputs());
  }
  [[nodiscard]] constexpr std::int64_t count() const { return x.rows * groups(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const InputRounding rounding = weights.scheme.input_rounding;
    const std::int64_t token = index / groups();
    const std::int64_t begin = index % groups() * group_inputs();
    const std::int64_t end = std::min(begin + group_inputs(), weights.positions());
    float largest = 0;
    for (std::int64_t position = begin; position < end; ++position)
      largest = std::fmax(largest, std::fabs(activation_at(weights, x, token, position)));
    const InputGrid grid = InputGrid::of(rounding, largest, weights.input_scale);
    for (std::int64_t position = begin; position < end; ++position) {
      const float value = activation_at(weights, x, token, position);
      rounded[token * weights.positions() + position] =
          is_rounded(x.dtype) ? RoundedInput{value, given_scales(token, index % groups())}
                              : RoundedInput{grid.level(rounding, value), grid.scale};
    }
  }
};

/// The sum of one output's terms, before the channel and input scales, and what its error bound needs.
struct TermSums {
  double sum = 0;
  double magnitudes = 0;
  double squares = 0;
  double activations = 0;
  double weights = 0;
  double largest_scale = 0;
  double largest_input_scale = 0;
  /// `magnitudes`, with FP8's least normal number added to each operand.
  double fp8_magnitudes = 0;

  /// `rounded` is null unless the scheme rounds activations, whose type is `dtype`.
  GARFISH_HOST_DEVICE TermSums(const WeightsView& layer, DType dtype, const ConstMatrix& x,
                               const RoundedInput* rounded, std::int64_t token, std::int64_t channel) {
    const FastRounding fast(layer, dtype, channel);
    const double least_normal_level = has_integer_codes(layer.scheme) ? 8 : E4m3::least_normal;
    std::int64_t position = 0;
    for (std::int64_t group = 0; group < layer.groups(); ++group) {
      const double scale = layer.scale(channel, group);
      const double offset = layer.offset(channel, group);
      const int zero = layer.zero_point(channel, group);
      largest_scale = std::fmax(largest_scale, std::fmax(std::fabs(scale), std::fabs(offset)));
      const std::int64_t end =
          group + 1 < layer.groups() ? position + layer.scheme.group_size : layer.positions();
      for (; position < end; ++position) {
        const std::int64_t input = layer.input_at(position);
        if (input < 0) continue;
        const RoundedInput operand = rounded != nullptr
                                         ? rounded[token * layer.positions() + position]
                                         : RoundedInput{activation_at(layer, x, token, position), 1};
        const float level = layer.level(channel, input, zero);
        if (layer.scheme.weight_type == WeightType::int4_fast) {
          add(operand, fast(level, scale), offset, fast.least_normal_weight());
        } else {
          add(operand, level * scale, offset, least_normal_level * std::fabs(scale));
        }
      }
    }
  }

 private:
  GARFISH_HOST_DEVICE void add(RoundedInput operand, double scaled, double offset, double least_weight) {
    const double activation = double{operand.level} * operand.scale;
    const double input_scale = std::fabs(operand.scale);
    const double weight = std::fabs(scaled) + std::fabs(offset);
    const double magnitude = std::fabs(activation) * weight;
    sum += activation * (scaled + offset);
    magnitudes += magnitude;
    squares += magnitude * magnitude;
    activations += std::fabs(activation);
    weights += weight;
    largest_input_scale = std::fmax(largest_input_scale, input_scale);
    fp8_magnitudes += (std::fabs(activation) + E4m3::least_normal * input_scale) * (weight + least_weight);
  }
};

/// The most that a tactic's sum may differ from `terms.sum`.
GARFISH_HOST_DEVICE double sum_bound(const WeightsView& weights, DType dtype, const TermSums& terms) {
  const Scheme& scheme = weights.scheme;
  const auto inputs = static_cast<double>(weights.inputs());
  const double unit = operand_roundoff(scheme, dtype);
  const double half_underflow = has_integer_codes(scheme) || scheme.is_dense() ? 0x1p-28 : 0x1p-24;
  double bound = (2 + unit) * unit * terms.magnitudes;
  bound += terms.largest_scale * (dtype == DType::f16 ? half_underflow * terms.activations
                                                      : 0x1p-116 * (terms.activations + inputs));
  // Tensor cores truncate, so an addition in f32 can lose a whole last place.
  bound += (inputs + 8) * 0x1p-23 * terms.magnitudes;
  if (scheme.weight_type == WeightType::int4_fast) {
    // Each step of FP8 tensor cores truncates 32 products, the running sum and the new one, 13 bits below the
    // largest of them.
    bound += 34 * static_cast<double>(ceil_div(weights.positions(), 32)) * 0x1p-13 * terms.fp8_magnitudes;
    // Packing leaves the very largest f16 scales as they are, which halves the step of e4m3's subnormals.
    bound += 0x1p-12 * terms.largest_scale * terms.activations;
  } else if (rounds_to_fp8(scheme.input_rounding)) {
    // FP8 tensor cores keep 13 bits below the largest of 128 terms and their running sum. This also covers
    // rounding activations to 16 bits, where each group of them has a scale.
    bound += 132 * 0x1p-13 * terms.fp8_magnitudes + 0x1p-25 * terms.largest_input_scale * terms.weights;
  }
  return bound;
}

/// The expectation of a value after it has been rounded to `dtype`.
GARFISH_HOST_DEVICE Expectation rounded_to(DType dtype, const Expectation& exact) {
  const double smallest_normal = dtype == DType::f16 ? 0x1p-14 : 0x1p-126;
  return {
      .value = exact.value,
      .bound = exact.bound + unit_roundoff(dtype) * (std::fabs(exact.value) + exact.bound + smallest_normal),
      .typical = exact.typical + smallest_normal};
}

/// An output with its bias, before it is rounded. `dtype` is that of the activations.
GARFISH_HOST_DEVICE Expectation expect_output(const WeightsView& weights, DType dtype, const TermSums& terms,
                                              float alpha, std::int64_t channel) {
  const double factor = double{alpha} * weights.channel_scale_of(channel) * weights.input_scale;
  const double bias = weights.bias_of(channel);
  const bool may_round_bias =
      weights.scheme.weight_type == WeightType::fp8 && rounds_to_fp8(weights.scheme.input_rounding);
  return {.value = factor * terms.sum + bias,
          .bound = std::fabs(factor) * sum_bound(weights, dtype, terms) +
                   (may_round_bias ? unit_roundoff(dtype) : 0x1p-23) * std::fabs(bias),
          .typical = std::sqrt(terms.squares * factor * factor + bias * bias)};
}

GARFISH_HOST_DEVICE double exact_activation(const Gate& formula, double value) {
  const double positive = value < 0 ? 0 : value;
  switch (formula.activation) {
    case Activation::silu: return value / (1 + std::exp(-formula.slope * value));
    case Activation::gelu: return value / 2 * (1 + std::erf(value / std::numbers::sqrt2));
    case Activation::gelu_tanh:
      return value / 2 *
             (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * value * value * value)));
    case Activation::relu: return positive;
    case Activation::relu2: return positive * positive;
    default: return value;
  }
}

/// The activation of an output, or of a gate under its limit. An error grows by the function's steepest
/// slope.
GARFISH_HOST_DEVICE Expectation expect_activation(const Gate& formula, const Expectation& input) {
  const double clamped = input.value > formula.limit ? formula.limit : input.value;
  const double value = exact_activation(formula, clamped);
  const double reach = std::fabs(clamped) + input.bound;
  const double steepest = formula.activation == Activation::relu2 ? 2 * reach : 1.13;
  return {.value = value,
          .bound = steepest * input.bound + 0x1p-20 * (reach + std::fabs(value)),
          .typical = steepest * input.typical};
}

GARFISH_HOST_DEVICE Expectation expect_gate(const Gate& formula, const Expectation& gate,
                                            const Expectation& up) {
  const Expectation active = expect_activation(formula, gate);
  const double limit = formula.limit;
  const double factor =
      (std::fabs(up.value) > limit ? std::copysign(limit, up.value) : up.value) + formula.up_offset;
  return {.value = active.value * factor,
          .bound = active.bound * (std::fabs(factor) + up.bound) +
                   std::fabs(active.value) * (up.bound + 0x1p-22 * std::fabs(factor)),
          .typical = std::hypot(active.typical * factor, active.value * up.typical)};
}

/// An output plus its residual, before that sum is rounded.
GARFISH_HOST_DEVICE Expectation expect_sum(const Expectation& output, double residual) {
  return {output.value + residual, output.bound, std::hypot(output.typical, residual)};
}

}  // namespace garfish::detail
