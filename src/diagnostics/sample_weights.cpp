#include <numeric>

#include "core/elements.hpp"
#include "core/float8.hpp"
#include "core/random.hpp"
#include "devices/matrix_maker.hpp"
#include "garfish/diagnostics.hpp"
#include "transforms/quantize_floats.hpp"
#include "weights/experts_layout.hpp"
#include "weights/mixture.hpp"

namespace garfish {
namespace detail {
namespace {

/// Sample inputs have the seed 1.
enum Seed : std::uint8_t {
  weight_seed = 2,
  pre_scale_seed,
  bias_seed,
  channel_scale_seed,
  order_seed,
  seeds
};

Matrix randomized(const Matrix& matrix, float deviation, std::uint64_t seed) {
  fill_random(matrix, deviation, seed);
  return matrix;
}

/// Codes and what belongs to their groups. Those of a padded order are made for all of its length.
Weights sample_codes(const LayerSpec& spec, Device device, std::uint64_t seed) {
  const Scheme& scheme = spec.scheme;
  const DType given_dtype = is_float(spec.scale_dtype) ? spec.scale_dtype : DType::bf16;
  Weights dense;
  const Matrix values =
      MatrixMaker{dense.owners, device}.matrix(scheme.is_dense() ? scheme.dtype() : given_dtype, spec.outputs,
                                               std::max(spec.inputs, spec.order_length));
  dense.scheme = scheme;
  dense.codes = randomized(values, 0.02F, seed);
  if (scheme.is_dense()) return dense;

  const bool symmetric = scheme.zero_kind == ZeroKind::symmetric;
  const QuantizeMethod method = symmetric ? QuantizeMethod::absmax : QuantizeMethod::minmax;
  Weights weights = scheme.weight_type == WeightType::nvfp4 && !spec.has_channel_scale
                        ? quantize_floats(values, scheme, method, GlobalScale::none, nullptr)
                        : quantize(values, scheme, method);
  weights.codes.columns = spec.inputs;
  return weights;
}

std::vector<std::int32_t> shuffled_order(const LayerSpec& spec, std::uint64_t seed) {
  std::vector<std::int32_t> order(spec.order_length, -1);
  std::iota(order.begin(), order.begin() + spec.inputs, 0);
  for (std::int64_t last = spec.order_length - 1; last > 0; --last)
    std::swap(order[last], order[random_bits(seed, last) % (last + 1)]);
  return order;
}

/// Leaves room for unit Gaussian inputs times a unit Gaussian pre-scale.
float input_scale_for(InputRounding rounding) {
  constexpr float largest_input = 20;
  if (rounding == InputRounding::fp8_static) return largest_input / E4m3::largest;
  return rounding == InputRounding::nvfp4 ? largest_input / (E4m3::largest * E2m1::largest) : 1;
}

/// Each `variant` gives other weights.
Weights sample_layer(const LayerSpec& spec, Device device, std::uint64_t variant) {
  const auto own = [variant](Seed seed) { return variant * seeds + seed; };
  Weights weights = sample_codes(spec, device, own(weight_seed));
  const MatrixMaker make{weights.owners, device};
  const auto random_row = [&](DType dtype, std::int64_t columns, Seed seed) {
    return randomized(make.matrix(dtype, 1, columns), 1, own(seed));
  };
  if (spec.has_pre_scale) weights.pre_scale = random_row(spec.pre_scale_dtype, spec.inputs, pre_scale_seed);
  if (spec.has_bias) weights.bias = random_row(spec.activation_dtype, spec.outputs, bias_seed);
  if (spec.has_channel_scale && weights.channel_scale.data == nullptr)
    weights.channel_scale = random_row(DType::f32, spec.outputs, channel_scale_seed);
  if (spec.order_length != 0)
    weights.input_order = make.row(DType::int32, shuffled_order(spec, own(order_seed)));
  weights.input_scale =
      input_scale_for(spec.scheme.input_rounding) * (1 + static_cast<float>(variant % 7) / 8);
  weights.gate = spec.gate;
  synchronize(device);
  return weights;
}

}  // namespace
}  // namespace detail

Weights sample_weights(const LayerSpec& spec, Device device) {
  const detail::PackedLayout checked(spec);
  return detail::sample_layer(spec, device, 0);
}

ExpertWeights sample_weights(const ExpertsSpec& spec, Device device) {
  const detail::ExpertsLayout checked(spec);
  return {spec.mixture, [spec, device](std::int32_t index) {
            detail::check_expert_index(spec.mixture, index);
            const auto variant = 2 * static_cast<std::uint64_t>(spec.mixture.first_expert + index);
            return Expert{detail::sample_layer(spec.up, device, variant),
                          detail::sample_layer(spec.down, device, variant + 1)};
          }};
}

}  // namespace garfish
