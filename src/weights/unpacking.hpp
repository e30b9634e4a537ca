#pragma once

#include <cstddef>
#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "core/sizes.hpp"
#include "formats/integer.hpp"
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
    with_format(layout.spec.scheme.weight_type, [&]<class Format>(Format) {
      constexpr int word_codes = 32 / Format::bits;
      const auto channel = static_cast<int>(index / row_words());
      const auto first = static_cast<int>(index % row_words()) * word_codes;
      const std::byte* tile = packed + layout.tile_offset(channel / tile_channels, first / tile_inputs);
      std::uint32_t word = 0;
      for (int field = 0; field < word_codes && first + field < layout.spec.inputs; ++field) {
        const int code = Format::code_at(tile, {channel % tile_channels, first % tile_inputs + field});
        word |= static_cast<std::uint32_t>(code) << field * Format::bits;
      }
      store(codes, index, word);
    });
  }
};

/// Writes contiguous [N,G] scales and zeros.
struct UnpackGroups {
  PackedLayout layout;
  const std::byte* packed;
  void* scales;
  void* zeros;

  [[nodiscard]] constexpr std::int64_t groups() const {
    return layout.spec.scheme.group_count(layout.spec.inputs);
  }
  [[nodiscard]] constexpr std::int64_t count() const { return layout.spec.outputs * groups(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const Scheme& scheme = layout.spec.scheme;
    const DType dtype = layout.spec.scale_dtype;
    const auto channel = static_cast<int>(index / groups());
    const auto input = static_cast<int>(index % groups()) * scheme.group_size;
    const std::byte* record = packed + layout.record_offset(channel, input);
    const std::byte* record_zeros = record + PackedLayout::record_scale_bytes;
    const int slot = channel % tile_channels;
    const bool given = layout.keeps_given_scales;
    const float factor = layout.epilogues(packed)[channel].factor;

    store_float(scales, dtype, index,
                given ? load_float(packed + layout.given_scales_offset, dtype, index)
                      : load_float(record, dtype, slot) * (factor * code_unit(dtype)));
    if (scheme.zero_kind == ZeroKind::point) {
      store(zeros, index, load<std::uint8_t>(record_zeros, slot));
    } else if (scheme.zero_kind == ZeroKind::offset) {
      store_float(zeros, dtype, index,
                  given ? load_float(packed + layout.given_offsets_offset, dtype, index)
                        : load_float(record_zeros, dtype, slot) * factor);
    }
  }
};

}  // namespace garfish::detail
