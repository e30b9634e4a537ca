#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "core/sizes.hpp"
#include "formats/formats.hpp"
#include "weights/layout.hpp"

// The jobs that turn a packed buffer back into `Weights`.

namespace garfish::detail {

/// Writes unsigned row-major codes, each row padded with zero bits to whole 32-bit words.
struct UnpackCodes {
  PackedLayout layout;
  const std::byte* packed;
  void* codes;

  [[nodiscard]] constexpr std::int64_t row_words() const {
    return ceil_div(layout.spec.inputs * layout.spec.scheme.weight_bits(), 32);
  }
  [[nodiscard]] constexpr std::int64_t count() const { return layout.spec.outputs * row_words(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const int bits = layout.spec.scheme.weight_bits();
    const std::int64_t output = index / row_words();
    const auto first = static_cast<int>(index % row_words()) * (32 / bits);
    std::uint32_t word = 0;
    for (int field = 0; field < 32 / bits && first + field < layout.spec.inputs; ++field)
      word |= static_cast<std::uint32_t>(code_at(output, first + field)) << field * bits;
    store(codes, index, word);
  }

 private:
  [[nodiscard]] GARFISH_HOST_DEVICE int code_at(std::int64_t output, int input) const {
    const int position =
        layout.spec.order_length > 0 ? load<std::int32_t>(packed + layout.positions_offset, input) : input;
    if (!is_tiled(layout.spec.scheme))
      return load<std::uint8_t>(packed, output * layout.padded_inputs() + position);
    const auto channel = static_cast<int>(layout.channel_of(output));
    const std::byte* tile = packed + layout.tile_offset(channel / tile_channels, position / tile_inputs);
    return with_format(layout.spec.scheme.weight_type, [&]<class Format>(Format) {
      return Format::code_at(tile, {channel % tile_channels, position % tile_inputs});
    });
  }
};

/// Writes contiguous scales and zeros.
struct UnpackGroups {
  PackedLayout layout;
  const std::byte* packed;
  void* scales;
  void* zeros;

  [[nodiscard]] constexpr std::int64_t count() const {
    return layout.spec.scheme.scale_rows(layout.spec.outputs) * layout.groups();
  }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const Scheme& scheme = layout.spec.scheme;
    const DType dtype = layout.spec.scale_dtype;
    const auto channel = static_cast<int>(layout.channel_of(index / layout.groups()));
    const auto position = static_cast<int>(index % layout.groups()) * scheme.group_size;
    const std::byte* record = packed + layout.record_offset(channel, position);
    const std::byte* record_zeros = record + PackedLayout::record_scale_bytes;
    const int tile_channel = channel % tile_channels;
    const auto restore = [&](std::int64_t given_offset, const auto& load_rebased) {
      if (layout.keeps_given_scales) return load_float(packed + given_offset, dtype, index);
      return static_cast<float>(std::ldexp(load_rebased(), -layout.rebasing(packed, channel)));
    };
    const auto load_scale = [&]() -> double {
      return with_format(scheme.weight_type, [&]<class Format>(Format) {
        return Format::load_scale(record, {tile_channel, position}, dtype);
      });
    };
    const auto load_offset = [&] {
      return load_float(record_zeros, dtype, tile_channel) / double{layout.code_unit};
    };

    store_float(scales, dtype, index, restore(layout.given_scales_offset, load_scale));
    if (scheme.zero_kind == ZeroKind::point) {
      store(zeros, index, load<std::uint8_t>(record_zeros, tile_channel));
    } else if (scheme.zero_kind == ZeroKind::offset) {
      store_float(zeros, dtype, index, restore(layout.given_offsets_offset, load_offset));
    }
  }
};

}  // namespace garfish::detail
