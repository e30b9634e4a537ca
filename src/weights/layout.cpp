#include "weights/layout.hpp"

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "formats/integer.hpp"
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

}  // namespace

PackedLayout::PackedLayout(const LayerSpec& layer) : spec(layer) {
  const Scheme& scheme = spec.scheme;
  check_layer(scheme, spec.outputs, spec.inputs);
  require(spec.activation_dtype == DType::f16 || spec.activation_dtype == DType::bf16, "activations are ",
          name(spec.activation_dtype), " but must be f16 or bf16");
  require(is_float(spec.scale_dtype), "scales are ", name(spec.scale_dtype), " but must be f32, f16 or bf16");

  channel_tiles = static_cast<int>(ceil_div(spec.outputs, tile_channels));
  input_tiles = static_cast<int>(ceil_div(spec.inputs, tile_inputs));
  tile_code_bytes = with_format(scheme.weight_type, [](auto format) { return format.tile_code_bytes; });
  tile_records = static_cast<int>(scheme.group_count(tile_inputs));
  record_bytes = record_scale_bytes + record_zero_bytes(scheme.zero_kind);
  tile_bytes = tile_code_bytes + tile_records * record_bytes;

  const bool has_offsets = scheme.zero_kind == ZeroKind::offset;
  // Offsets in f16 are multiplied by the unit of the codes, which can push bits out of the smallest.
  keeps_given_scales =
      spec.scale_dtype != spec.activation_dtype || (has_offsets && spec.activation_dtype == DType::f16);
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
}

}  // namespace garfish::detail
