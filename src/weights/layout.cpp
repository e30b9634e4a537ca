#include "weights/layout.hpp"

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "weights/view.hpp"

namespace garfish::detail {
namespace {

int record_zero_bytes(ZeroKind kind) {
  switch (kind) {
    case ZeroKind::point: return tile_channels;
    case ZeroKind::offset: return tile_channels * 2;
    default: return 0;
  }
}

void check_spec(const LayerSpec& spec) {
  check_layer(spec.scheme, spec.outputs, spec.inputs);
  if (spec.gate) check_gate(*spec.gate, spec.outputs);
  require(is_float(spec.pre_scale_dtype), "the pre-scale is ", name(spec.pre_scale_dtype),
          " but must be f32, f16 or bf16");
  const DType dtype = spec.activation_dtype;
  if (spec.scheme.is_dense()) {
    require(dtype == spec.scheme.dtype(), "activations are ", name(dtype), " but must be ",
            name(spec.scheme.dtype()), ", as the dense weights are; convert one or the other");
    require(!spec.has_channel_scale && spec.order_length == 0,
            "dense weights cannot have a channel scale or an input order");
    return;
  }
  require(dtype == DType::f16 || dtype == DType::bf16, "activations are ", name(dtype),
          " but must be f16 or bf16");
  check_scale_dtype(spec.scheme, spec.scale_dtype);
  require(spec.order_length == 0 ||
              (spec.order_length >= spec.inputs && spec.order_length <= max_layer_dimension),
          "the input order has ", spec.order_length, " entries, but must have from ", spec.inputs, " to ",
          max_layer_dimension);
}

/// Whether unpacking could not recover the given scales exactly from the rebased ones in the records.
bool records_lose_scales(const LayerSpec& spec) {
  const Scheme& scheme = spec.scheme;
  // Offsets in f16 are multiplied by the unit of the codes, which can push bits out of the smallest.
  return !has_integer_codes(scheme) || spec.scale_dtype != spec.activation_dtype ||
         (scheme.zero_kind == ZeroKind::offset && spec.activation_dtype == DType::f16);
}

}  // namespace

PackedLayout::PackedLayout(const LayerSpec& layer) : spec(layer) {
  check_spec(spec);
  lay_out_tiles();
  keeps_given_scales = rebases_scales && records_lose_scales(spec);
  lay_out_sections();
}

void PackedLayout::lay_out_tiles() {
  const Scheme& scheme = spec.scheme;
  channel_tiles = static_cast<int>(ceil_div(spec.outputs, tile_channels));
  input_tiles = static_cast<int>(ceil_div(positions(), tile_inputs));
  tile_code_bytes = tile_channels * tile_inputs * scheme.weight_bits() / 8;
  if (!is_tiled(scheme)) {
    tile_records = 1;
    rebases_scales = !scheme.is_dense();
    tile_bytes = tile_code_bytes;
    input_tile_stride = tile_bytes / tile_channels;
    const std::int64_t row_bytes = input_tiles * input_tile_stride;
    parity_stride = output_of(1) * row_bytes;
    pair_stride = (spec.gate ? 1 : 2) * row_bytes;
    channel_tile_stride = tile_channels / 2 * pair_stride;
    return;
  }
  with_format(scheme.weight_type, [&]<class Format>(Format) {
    record_scales = Format::record_scales;
    rebases_scales = Format::rebases_scales;
    code_unit = Format::code_unit(spec.activation_dtype);
    if constexpr (Format::rebases_scales)
      largest_scale_exponent = Format::largest_scale_exponent(spec.activation_dtype);
  });
  tile_records = static_cast<int>(scheme.group_count(tile_inputs)) / record_scales;
  record_bytes = record_scale_bytes + record_zero_bytes(scheme.zero_kind);
  tile_bytes = tile_code_bytes + tile_records * record_bytes;
  channel_tile_stride = tile_bytes;
  input_tile_stride = std::int64_t{channel_tiles} * tile_bytes;
}

void PackedLayout::lay_out_sections() {
  const auto append = [this](bool present, std::int64_t count, std::int64_t element_bytes) {
    const std::int64_t offset = size;
    if (present) size += round_up(count * element_bytes, 256);
    return offset;
  };
  const Scheme& scheme = spec.scheme;
  const int activation_bytes = byte_width(spec.activation_dtype);
  const std::int64_t given_scales = scheme.scale_rows(spec.outputs) * groups();
  const int scale_bytes = bit_width(spec.scale_dtype) / 8;
  const std::int64_t cublas_scales =
      has_tile_scales() ? ceil_div(spec.outputs, tile_inputs) * cublas_scale_stride() : padded_channels();

  append(true, tile_count(), tile_bytes);
  epilogue_offset = append(true, padded_channels(), sizeof(ChannelEpilogue));
  rebasing_offset = append(true, padded_channels(), sizeof(std::int32_t));
  tile_scales_offset = append(has_tile_scales(), tile_count() * tile_channels, sizeof(float));
  cublas_scales_offset = append(scheme.weight_type == WeightType::fp8, cublas_scales, sizeof(float));
  cublas_bias_offset = append(!is_tiled(scheme) && spec.has_bias, spec.outputs, activation_bytes);
  constants_offset = append(true, 1, sizeof(LayerConstants));
  pre_scale_offset = append(spec.has_pre_scale, spec.inputs, sizeof(float));
  narrow_pre_scale_offset = append(spec.has_pre_scale, round_up(spec.inputs, tile_inputs), activation_bytes);
  order_offset = append(spec.order_length > 0, padded_inputs(), sizeof(std::int32_t));
  positions_offset = append(spec.order_length > 0, spec.inputs, sizeof(std::int32_t));
  given_scales_offset = append(keeps_given_scales, given_scales, scale_bytes);
  given_offsets_offset =
      append(keeps_given_scales && scheme.zero_kind == ZeroKind::offset, given_scales, scale_bytes);
  channel_scale_offset = append(spec.has_channel_scale, spec.outputs, sizeof(float));
}

}  // namespace garfish::detail
