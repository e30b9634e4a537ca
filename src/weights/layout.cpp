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

void check_dtypes(const LayerSpec& spec) {
  const DType dtype = spec.activation_dtype;
  if (spec.scheme.is_dense()) {
    require(dtype == spec.scheme.dtype(), "activations are ", name(dtype), " but must be ",
            name(spec.scheme.dtype()), ", as the dense weights are; convert one or the other");
    return;
  }
  require(dtype == DType::f16 || dtype == DType::bf16, "activations are ", name(dtype),
          " but must be f16 or bf16");
  require(is_float(spec.scale_dtype), "scales are ", name(spec.scale_dtype), " but must be f32, f16 or bf16");
}

}  // namespace

PackedLayout::PackedLayout(const LayerSpec& layer) : spec(layer) {
  const Scheme& scheme = spec.scheme;
  const bool is_dense = scheme.is_dense();
  check_layer(scheme, spec.outputs, spec.inputs);
  check_dtypes(spec);

  channel_tiles = static_cast<int>(ceil_div(spec.outputs, tile_channels));
  input_tiles = static_cast<int>(ceil_div(spec.inputs, tile_inputs));
  tile_code_bytes = tile_channels * tile_inputs * scheme.weight_bits() / 8;
  tile_records = static_cast<int>(scheme.group_count(tile_inputs));
  record_bytes = is_dense ? 0 : record_scale_bytes + record_zero_bytes(scheme.zero_kind);
  tile_bytes = tile_code_bytes + tile_records * record_bytes;
  channel_tile_stride = is_dense ? std::int64_t{input_tiles} * tile_bytes : tile_bytes;
  input_tile_stride = is_dense ? tile_bytes / tile_channels : std::int64_t{channel_tiles} * tile_bytes;

  const bool has_offsets = scheme.zero_kind == ZeroKind::offset;
  // Offsets in f16 are multiplied by the unit of the codes, which can push bits out of the smallest.
  keeps_given_scales = !is_dense && (spec.scale_dtype != spec.activation_dtype ||
                                     (has_offsets && spec.activation_dtype == DType::f16));
  const std::int64_t given_bytes =
      keeps_given_scales ? spec.outputs * scheme.group_count(spec.inputs) * bit_width(spec.scale_dtype) / 8
                         : 0;

  const auto append = [this](std::int64_t bytes) {
    const std::int64_t offset = size;
    size += round_up(bytes, 256);
    return offset;
  };
  append(tile_count() * tile_bytes);
  epilogue_offset = append(padded_channels() * std::int64_t{sizeof(ChannelEpilogue)});
  pre_scale_offset = append(spec.has_pre_scale ? spec.inputs * std::int64_t{sizeof(float)} : 0);
  given_scales_offset = append(given_bytes);
  given_offsets_offset = append(has_offsets ? given_bytes : 0);
  dense_bias_offset =
      append(is_dense && spec.has_bias ? spec.outputs * byte_width(spec.activation_dtype) : 0);
}

}  // namespace garfish::detail
