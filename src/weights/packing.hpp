#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "formats/formats.hpp"
#include "weights/layout.hpp"
#include "weights/view.hpp"

// The jobs that fill a packed buffer. `PackEpilogues` comes before the others, which read or spoil its
// results. Packing in stream order cannot throw, so a channel that cannot be represented gets the factor NaN.

namespace garfish::detail {

struct PackEpilogues {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;

  [[nodiscard]] constexpr std::int64_t count() const { return layout.padded_channels(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t channel) const {
    const std::int64_t output = layout.output_of(channel);
    const bool is_padding = output >= weights.outputs();
    const int shift = is_padding ? 0 : rebasing(output);
    ChannelEpilogue epilogue{.factor = 1, .bias = 0};
    if (!is_padding) epilogue = {.factor = factor(output, shift), .bias = weights.bias_of(output)};
    store(packed + layout.epilogue_offset, channel, epilogue);
    store<std::int32_t>(packed + layout.rebasing_offset, channel, shift);
    if (has_one_fp8_scale()) store(packed + layout.cublas_scales_offset, output, epilogue.factor);
    if (channel == 0) store(packed + layout.constants_offset, 0, LayerConstants{weights.input_scale, 0});
  }

 private:
  /// The factor takes the place of such a scale.
  [[nodiscard]] constexpr bool has_one_fp8_scale() const {
    return weights.scheme.weight_type == WeightType::fp8 && !layout.has_tile_scales();
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float factor(std::int64_t output, int shift) const {
    for (std::int64_t group = 0; group < weights.groups(); ++group) {
      if (!weights.zero_point_in_range(output, group) || !weights.scale_has_valid_sign(output, group) ||
          std::isnan(weights.scale(output, group)))
        return std::numeric_limits<float>::quiet_NaN();
    }
    const double scale = has_one_fp8_scale() ? weights.scale(output, 0) : std::ldexp(1.0, -shift);
    return static_cast<float>(scale / layout.code_unit * weights.channel_scale_of(output) *
                              weights.input_scale);
  }

  /// The exponent of the power of two that takes the channel's largest scale to where its format wants it.
  [[nodiscard]] GARFISH_HOST_DEVICE int rebasing(std::int64_t output) const {
    if (!layout.rebases_scales || has_one_fp8_scale()) return 0;
    float largest = 0;
    for (std::int64_t group = 0; group < weights.groups(); ++group) {
      largest = std::fmax(largest, std::fabs(weights.scale(output, group)));
      largest = std::fmax(largest, std::fabs(weights.offset(output, group)) * layout.code_unit);
    }
    const bool is_half = layout.spec.activation_dtype == DType::f16;
    if (!is_half) largest = round_to(DType::bf16, largest);  // Or it could round up to 2 afterwards.
    const int exponent = static_cast<int>(bits_of(largest) >> 23) - 127;
    // These keep the factor a normal float. Shifting halves down could lose bits, which is only allowed, and
    // only needed, beside a copy of the scales.
    const int unit_shift = 127 - static_cast<int>(bits_of(layout.code_unit) >> 23);
    const int least_shift = is_half && !layout.keeps_given_scales ? 0 : unit_shift - 127;
    return std::clamp(layout.largest_scale_exponent - exponent, least_shift, unit_shift + 112);
  }
};

/// Also writes the scales of FP8 weights that have several in a row.
struct PackRecords {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;

  [[nodiscard]] constexpr std::int64_t count() const {
    return std::int64_t{layout.padded_channels()} * (layout.padded_inputs() / scale_inputs());
  }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto channel = static_cast<int>(index % layout.padded_channels());
    const auto position = static_cast<int>(index / layout.padded_channels()) * scale_inputs();
    const std::int64_t output = layout.output_of(channel);
    const bool is_padding = output >= weights.outputs() || position >= weights.positions();
    const std::int64_t group = weights.group_of(position);
    const float scale = is_padding ? 0 : weights.scale(output, group);
    const int shift = layout.rebasing(packed, channel);
    if (layout.has_tile_scales()) {
      store(packed + layout.tile_scales_offset, index, std::ldexp(scale, shift));
      if (output % tile_inputs == 0) {
        store(packed + layout.cublas_scales_offset,
              output / tile_inputs * layout.cublas_scale_stride() + position / tile_inputs, scale);
      }
      return;
    }

    const DType dtype = layout.spec.activation_dtype;
    std::byte* scales = packed + layout.record_offset(channel, position);
    std::byte* zeros = scales + PackedLayout::record_scale_bytes;
    const int slot = channel % tile_channels;
    with_format(weights.scheme.weight_type, [&]<class Format>(Format) {
      Format::store_scale(scales, {slot, position}, dtype, std::ldexp(scale, shift));
    });
    if (weights.scheme.zero_kind == ZeroKind::point) {
      const int zero = is_padding ? weights.middle_code() : weights.zero_point(output, group);
      store(zeros, slot, static_cast<std::uint8_t>(zero));
    } else if (weights.scheme.zero_kind == ZeroKind::offset) {
      const double offset = is_padding ? 0 : weights.offset(output, group);
      store_float(zeros, dtype, slot, static_cast<float>(std::ldexp(offset * layout.code_unit, shift)));
    }
  }

 private:
  [[nodiscard]] constexpr int scale_inputs() const { return layout.record_inputs() / layout.record_scales; }
};

/// Padding need not come out as a weight of zero, since every back end pads the activations with zeros.
struct PackCodes {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;

  [[nodiscard]] constexpr std::int64_t count() const {
    return layout.tile_count() * layout.tile_code_bytes / 4;
  }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    if (!is_tiled(weights.scheme)) {
      pack_fp8_word(index);
      return;
    }
    with_format(weights.scheme.weight_type, [&]<class Format>(Format) {
      // Neighbouring tiles of the job lie along the inputs, as the given codes usually do.
      const std::int64_t tile = index / Format::tile_words;
      const std::int64_t channel_tile = tile / layout.input_tiles;
      const std::int64_t input_tile = tile % layout.input_tiles;
      const auto word = static_cast<int>(index % Format::tile_words);
      const std::uint32_t codes = Format::pack_word(word, [&](TilePosition place) {
        return code_at(layout.output_of(channel_tile * tile_channels + place.channel),
                       input_tile * tile_inputs + place.input);
      });
      store(packed + layout.tile_offset(channel_tile, input_tile), word, codes);
    });
  }

 private:
  [[nodiscard]] GARFISH_HOST_DEVICE int code_at(std::int64_t output, std::int64_t position) const {
    const std::int64_t input = weights.input_at(position);
    return output >= weights.outputs() || input < 0 ? weights.middle_code() : weights.code(output, input);
  }

  GARFISH_HOST_DEVICE void pack_fp8_word(std::int64_t index) const {
    const std::int64_t output = index * 4 / layout.padded_inputs();
    std::uint32_t word = 0;
    for (int byte = 0; byte < 4; ++byte) {
      const E4m3 code{static_cast<std::uint8_t>(code_at(output, index * 4 % layout.padded_inputs() + byte))};
      word |= std::uint32_t{code.bits} << 8 * byte;
      // Moving its bits into a wider type would make a number of it.
      if (code.is_nan())
        store(packed + layout.epilogue_offset, layout.channel_of(output) * 2, code.to_float());
    }
    store(packed, index, word);
  }
};

struct PackOrder {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;

  [[nodiscard]] constexpr std::int64_t count() const { return layout.padded_inputs(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t position) const {
    const std::int64_t input = weights.input_at(position);
    store(packed + layout.order_offset, position, static_cast<std::int32_t>(input));
    if (input >= 0) store(packed + layout.positions_offset, input, static_cast<std::int32_t>(position));
  }
};

}  // namespace garfish::detail
