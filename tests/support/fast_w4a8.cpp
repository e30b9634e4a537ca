#include "support/fast_w4a8.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/float8.hpp"
#include "support/layers.hpp"
#include "weights/layout.hpp"
#include "weights/view.hpp"

namespace garfish::testing {
namespace {

constexpr std::size_t step_products = 32;

/// The largest power of two that is not above its magnitude, or 0.
double binade(double value) {
  return value == 0 ? 0 : std::ldexp(1.0, std::ilogb(value));
}

/// Towards zero, to 13 bits below `top`.
double truncated(double value, double top) {
  return value == 0 ? 0 : std::trunc(value / top * 0x1p13) * top * 0x1p-13;
}

/// Each step aligns its products and the running sum to the largest exponent, and truncates them and their
/// sum. A product's exponent is the sum of its factors' stored ones.
double short_sum(std::span<const float> weights, std::span<const float> activations) {
  const auto stored_binade = [](float level) {
    return level == 0 ? 0 : std::max<double>(binade(level), detail::E4m3::least_normal);
  };
  double sum = 0;
  for (std::size_t begin = 0; begin < weights.size(); begin += step_products) {
    const std::size_t end = std::min(begin + step_products, weights.size());
    double top = binade(sum);
    for (std::size_t input = begin; input < end; ++input)
      top = std::max(top, stored_binade(weights[input]) * stored_binade(activations[input]));
    sum = truncated(sum, top);
    for (std::size_t input = begin; input < end; ++input)
      sum += truncated(double{weights[input]} * activations[input], top);
    sum = truncated(sum, binade(sum));
  }
  return sum;
}

}  // namespace

Weights rounded_as_by_fast_kernel(const Weights& weights, DType activation_dtype) {
  const detail::PackedLayout layout(LayerSpec::of(weights, activation_dtype));
  const Buffer packed(layout.spec.packed_size(), Device::cpu());
  pack(weights, activation_dtype, packed.bytes(), Device::cpu());
  const detail::WeightsView view(weights);
  const float multiplier = activation_dtype == DType::bf16 ? 8 : 0x1p-12F;
  const auto level_at = [&](std::int64_t output, std::int64_t input) {
    const auto channel = static_cast<int>(output);
    const float scale =
        detail::load_float(packed.data() + layout.record_offset(channel, static_cast<int>(input)),
                           activation_dtype, channel % detail::tile_channels);
    const float level = view.level(output, input, view.zero_point(output, view.group_of(input)));
    return detail::round_to(DType::f16, level * scale * multiplier);
  };
  const auto scale_at = [&](std::int64_t output, std::int64_t /*group*/) {
    return std::ldexp(1 / multiplier, -layout.rebasing(packed.data(), output));
  };
  Weights rounded =
      weights_of({WeightType::fp8, Scheme::whole_row, ZeroKind::symmetric, InputRounding::fp8_static},
                 weights.outputs(), weights.inputs(), level_at, scale_at);
  rounded.input_scale = weights.input_scale;
  return rounded;
}

Tensor with_short_sums(const Weights& rounded, const Tensor& x, DType output_dtype) {
  const std::vector<float> levels = values_of(rounded.codes);
  const std::vector<float> scales = values_of(rounded.scales);
  std::vector<float> activations = values_of(x.view());
  for (float& value : activations) value = detail::E4m3::from(value / rounded.input_scale).to_float();
  const auto row = [inputs = rounded.inputs()](std::span<const float> matrix, std::int64_t index) {
    return matrix.subspan(index * inputs, inputs);
  };
  return {output_dtype, x.view().rows, rounded.outputs(), [&](auto token, auto output) {
            return static_cast<float>(short_sum(row(levels, output), row(activations, token)) *
                                      scales[output] * rounded.input_scale);
          }};
}

}  // namespace garfish::testing
