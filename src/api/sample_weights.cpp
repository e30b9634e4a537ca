#include "core/elements.hpp"
#include "garfish/diagnostics.hpp"
#include "garfish/quantize.hpp"
#include "weights/layout.hpp"

namespace garfish {

Weights sample_weights(const LayerSpec& spec, Device device) {
  const detail::PackedLayout checked(spec);
  const Scheme& scheme = spec.scheme;
  Weights weights;
  std::uint64_t seed = 2;  // Sample inputs have the seed 1.
  const auto random = [&](DType dtype, std::int64_t rows, std::int64_t columns, float deviation) {
    const Buffer buffer(static_cast<std::size_t>(rows * columns * detail::byte_width(dtype)), device);
    weights.owners.push_back(buffer.owner());
    const Matrix matrix(buffer.data(), dtype, {rows, columns}, device);
    fill_random(matrix, deviation, seed++);
    return matrix;
  };

  weights.scheme = scheme;
  weights.codes =
      random(scheme.is_dense() ? scheme.dtype() : spec.scale_dtype, spec.outputs, spec.inputs, 0.02F);
  if (!scheme.is_dense()) {
    const bool symmetric = scheme.zero_kind == ZeroKind::symmetric;
    weights = quantize(weights.codes, scheme, symmetric ? QuantizeMethod::absmax : QuantizeMethod::minmax);
  }
  if (spec.has_pre_scale) weights.pre_scale = random(spec.activation_dtype, 1, spec.inputs, 1);
  if (spec.has_bias) weights.bias = random(spec.activation_dtype, 1, spec.outputs, 1);
  synchronize(device);
  return weights;
}

}  // namespace garfish
