#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "formats/integer.hpp"
#include "weights/layout.hpp"
#include "weights/view.hpp"

// The jobs that fill a packed buffer. `PackEpilogues` comes before `PackRecords`, which reads its factors.

namespace garfish::detail {

struct PackEpilogues {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;

  [[nodiscard]] constexpr std::int64_t count() const { return layout.padded_channels(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t channel) const {
    ChannelEpilogue epilogue{.factor = 1, .bias = 0};
    if (channel < weights.outputs()) epilogue = {.factor = factor(channel), .bias = weights.bias_of(channel)};
    store(packed + layout.epilogue_offset, channel, epilogue);
  }

 private:
  /// A channel's scales are rebased by a power of two. In f16 the largest goes near the top of the range:
  /// none overflows, and small weights stay clear of the subnormals. In bf16 it goes below 2, so that kernels
  /// can multiply it by 2^127.
  [[nodiscard]] GARFISH_HOST_DEVICE float factor(std::int64_t channel) const {
    if (weights.scheme.is_dense()) return 1;
    const float unit = code_unit(layout.spec.activation_dtype);
    float largest = 0;
    for (std::int64_t group = 0; group < weights.groups(); ++group) {
      // Packing in stream order cannot throw, so it marks a channel that it cannot represent.
      if (!weights.zero_point_in_range(channel, group)) return std::numeric_limits<float>::quiet_NaN();
      largest = std::fmax(largest, std::fabs(weights.scale(channel, group)));
      largest = std::fmax(largest, std::fabs(weights.offset(channel, group)) * unit);
    }
    const bool is_half = layout.spec.activation_dtype == DType::f16;
    if (!is_half) largest = round_to(DType::bf16, largest);  // Or it could round up to 2 afterwards.
    const int target_exponent = is_half ? 14 : 0;
    const int exponent = static_cast<int>(bits_of(largest) >> 23) - 127;
    constexpr int widest_shift = 118;  // Keeps the factor a normal float.
    // Shifting halves down could lose bits, which is only allowed, and only needed, beside a copy of the
    // scales.
    const int least_shift = is_half && !layout.keeps_given_scales ? 0 : -widest_shift;
    return std::ldexp(1 / unit, -std::clamp(target_exponent - exponent, least_shift, int{widest_shift}));
  }
};

struct PackRecords {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;

  [[nodiscard]] constexpr std::int64_t count() const {
    return std::int64_t{layout.padded_channels()} * layout.input_tiles * layout.tile_records;
  }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto channel = static_cast<int>(index % layout.padded_channels());
    const auto input = static_cast<int>(index / layout.padded_channels()) * layout.record_inputs();
    const bool is_padding = channel >= weights.outputs() || input >= weights.inputs();
    const std::int64_t group = weights.group_of(input);
    const DType dtype = layout.spec.activation_dtype;
    const float factor = layout.epilogues(packed)[channel].factor;
    const float scale_factor = factor * code_unit(dtype);

    std::byte* scales = packed + layout.record_offset(channel, input);
    std::byte* zeros = scales + PackedLayout::record_scale_bytes;
    const int slot = channel % tile_channels;
    store_float(scales, dtype, slot, is_padding ? 0 : weights.scale(channel, group) / scale_factor);
    if (weights.scheme.zero_kind == ZeroKind::point) {
      const int zero = is_padding ? weights.middle_code() : weights.zero_point(channel, group);
      store(zeros, slot, static_cast<std::uint8_t>(zero));
    } else if (weights.scheme.zero_kind == ZeroKind::offset) {
      store_float(zeros, dtype, slot, is_padding ? 0 : weights.offset(channel, group) / factor);
    }
  }
};

/// Padding inside a short last group may have any value, since every back end pads the activations with
/// zeros.
struct PackCodes {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;

  [[nodiscard]] constexpr std::int64_t count() const {
    return layout.tile_count() * layout.tile_code_bytes / 4;
  }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    with_format(weights.scheme.weight_type, [&]<class Format>(Format) {
      // Neighbouring tiles of the job lie along the inputs, as the given codes usually do.
      const std::int64_t tile = index / Format::tile_words;
      const std::int64_t channel_tile = tile / layout.input_tiles;
      const std::int64_t input_tile = tile % layout.input_tiles;
      const auto word = static_cast<int>(index % Format::tile_words);
      const std::uint32_t codes = Format::pack_word(word, [&](TilePosition position) {
        const std::int64_t channel = channel_tile * tile_channels + position.channel;
        const std::int64_t input = input_tile * tile_inputs + position.input;
        const bool is_padding = channel >= weights.outputs() || input >= weights.inputs();
        return is_padding ? weights.middle_code() : weights.code(channel, input);
      });
      store(packed + layout.tile_offset(channel_tile, input_tile), word, codes);
    });
  }
};

}  // namespace garfish::detail
