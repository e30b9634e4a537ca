#include "api/packing.hpp"

#include "api/backends.hpp"
#include "core/errors.hpp"
#include "core/sizes.hpp"

namespace garfish {

using detail::PackedLayout;

LayerSpec LayerSpec::of(const Weights& weights, DType activation_dtype) {
  const detail::WeightsView view(weights);
  return {.scheme = view.scheme,
          .outputs = view.outputs(),
          .inputs = view.inputs(),
          .activation_dtype = activation_dtype,
          .scale_dtype = view.scheme.is_dense() ? view.codes.dtype : view.scales.dtype,
          .has_pre_scale = view.pre_scale.data != nullptr,
          .has_bias = view.bias.data != nullptr};
}

std::size_t LayerSpec::packed_size() const {
  return static_cast<std::size_t>(PackedLayout(*this).size);
}

void detail::check_packed_buffer(const PackedLayout& layout, std::span<const std::byte> packed) {
  require(packed.data() != nullptr, "the packed buffer is null");
  require(packed.size() >= static_cast<std::size_t>(layout.size), "the packed buffer has ", packed.size(),
          " bytes but the layer needs ", layout.size);
  require(is_aligned(packed.data(), 16), "the packed buffer must be aligned to 16 bytes");
}

void detail::check_device_group_values(const Weights& weights) {
  WeightsView view(weights);
  const Buffer scales = move_to(view.scales, Device::cpu(), nullptr);
  const Buffer zeros = move_to(view.zeros, Device::cpu(), nullptr);
  check_group_values(view);
}

void pack(const Weights& weights, DType activation_dtype, std::span<std::byte> packed, Device device,
          Stream stream) {
  const PackedLayout layout(LayerSpec::of(weights, activation_dtype));
  detail::check_packed_buffer(layout, packed);
  if (!weights.device().is_cuda()) detail::check_group_values(detail::WeightsView(weights));
  const detail::Backend& backend = detail::backend_of(device);
  const bool needs_copy = weights.device() != device;
  const Weights copied = needs_copy ? weights.to(device, stream) : Weights{};
  const detail::WeightsView view(needs_copy ? copied : weights);

  backend.run(detail::PackEpilogues{layout, view, packed.data()}, stream);
  if (view.scheme.is_dense()) {
    if (layout.padded_channels() != view.outputs() || layout.padded_inputs() != view.inputs())
      backend.fill(packed.data(), 0, static_cast<std::size_t>(layout.epilogue_offset), stream);
    backend.run(detail::Convert{view.codes, layout.dense_matrix<void>(packed.data(), device)}, stream);
  } else {
    backend.run(detail::PackRecords{layout, view, packed.data()}, stream);
    backend.run(detail::PackCodes{layout, view, packed.data()}, stream);
  }
  const auto keep = [&](const ConstMatrix& part, std::int64_t offset, DType dtype) {
    const Matrix section(packed.data() + offset, dtype, {part.rows, part.columns}, device);
    backend.run(detail::Convert{part, section}, stream);
  };
  if (layout.spec.has_pre_scale) keep(view.pre_scale, layout.pre_scale_offset, DType::f32);
  if (layout.spec.has_bias && view.scheme.is_dense())
    keep(view.bias, layout.dense_bias_offset, activation_dtype);
  if (layout.keeps_given_scales) {
    keep(view.scales, layout.given_scales_offset, view.scales.dtype);
    if (view.scheme.zero_kind == ZeroKind::offset)
      keep(view.zeros, layout.given_offsets_offset, view.zeros.dtype);
  }
  if (needs_copy) backend.synchronize(stream);
}

Weights detail::unpack(const PackedLayout& layout, const std::byte* packed, Device device, Stream stream) {
  const LayerSpec& spec = layout.spec;
  const Backend& backend = backend_of(device);
  Weights weights;
  weights.scheme = spec.scheme;
  const auto allocate = [&](ConstMatrix& part, DType dtype, std::int64_t rows, std::int64_t columns) {
    const Buffer buffer(static_cast<std::size_t>(rows * columns * bit_width(dtype) / 8), device);
    weights.owners.push_back(buffer.owner());
    const Matrix matrix(buffer.data(), dtype, {rows, columns}, device);
    part = matrix;
    return matrix;
  };

  if (spec.scheme.is_dense()) {
    const Matrix values = allocate(weights.codes, spec.activation_dtype, spec.outputs, spec.inputs);
    backend.run(Convert{layout.dense_matrix<const void>(packed, device), values}, stream);
  } else {
    const Matrix codes = allocate(weights.codes, spec.scheme.dtype(), spec.outputs,
                                  round_up(spec.inputs, 32 / spec.scheme.weight_bits()));
    weights.codes.columns = spec.inputs;
    backend.run(UnpackCodes{layout, packed, codes.data}, stream);

    const std::int64_t groups = spec.scheme.group_count(spec.inputs);
    const Matrix scales = allocate(weights.scales, spec.scale_dtype, spec.outputs, groups);
    Matrix zeros;
    if (spec.scheme.zero_kind != ZeroKind::symmetric) {
      const DType dtype = spec.scheme.zero_kind == ZeroKind::point ? DType::uint8 : spec.scale_dtype;
      zeros = allocate(weights.zeros, dtype, spec.outputs, groups);
    }
    backend.run(UnpackGroups{layout, packed, scales.data, zeros.data}, stream);
  }

  if (spec.has_pre_scale) {
    const ConstMatrix stored(layout.pre_scale(packed), DType::f32, {spec.inputs}, device);
    backend.run(Convert{stored, allocate(weights.pre_scale, DType::f32, 1, spec.inputs)}, stream);
  }
  if (spec.has_bias) {
    ConstMatrix stored(&layout.epilogues(packed)->bias, DType::f32, {spec.outputs}, device);
    stored.column_stride = sizeof(ChannelEpilogue) / sizeof(float);
    const DType dtype = spec.scheme.is_dense() ? spec.activation_dtype : DType::f32;
    backend.run(Convert{stored, allocate(weights.bias, dtype, 1, spec.outputs)}, stream);
  }
  backend.synchronize(stream);
  return weights;
}

}  // namespace garfish
