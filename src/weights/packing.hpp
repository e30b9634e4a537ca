#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "formats/formats.hpp"
#include "weights/layout.hpp"
#include "weights/raw_layout.hpp"
#include "weights/view.hpp"

// The jobs that fill a packed buffer. `PackEpilogues` must run first: the others read its rebasing, or
// overwrite a factor with NaN. Packing in stream order cannot throw, so a channel that cannot be represented
// gets the factor NaN.

namespace garfish::detail {

/// What packing must know of all the groups of a channel before it can write any.
struct GroupSummary {
  /// The largest magnitude among the scales, and the offsets times the unit of the codes.
  float largest = 0;
  bool is_valid = true;

  GARFISH_HOST_DEVICE void add_scale(const Scheme& scheme, float scale) {
    largest = std::fmax(largest, std::fabs(scale));
    if (std::isnan(scale) || (scheme.weight_type == WeightType::nvfp4 && scale < 0)) is_valid = false;
  }

  GARFISH_HOST_DEVICE void add_offset(const PackedLayout& layout, float offset) {
    largest = std::fmax(largest, std::fabs(offset) * layout.code_unit);
  }

  GARFISH_HOST_DEVICE void add_zero_point(int middle_code, int zero_point) {
    if (zero_point < 0 || zero_point >= 2 * middle_code) is_valid = false;
  }
};

/// A layer to pack, with the arithmetic that the jobs share with a device's own packing code.
struct PackingTask {
  PackedLayout layout;
  WeightsView weights;
  std::byte* packed;
  /// The order of codes in a raw layout, which takes the place of their strides and their signedness.
  std::optional<SlotOrder> raw_order = {};

  /// The exponent of the power of two that takes a channel's largest scale to where its format wants it.
  [[nodiscard]] GARFISH_HOST_DEVICE int rebasing(std::int64_t output, GroupSummary groups) const {
    if (output >= weights.outputs() || !layout.rebases_scales || has_one_fp8_scale()) return 0;
    const bool is_half = layout.spec.activation_dtype == DType::f16;
    // Without this rounding, a bf16 scale could round up to 2 afterwards.
    const float largest = is_half ? groups.largest : round_to(DType::bf16, groups.largest);
    const int exponent = static_cast<int>(bits_of(largest) >> 23) - 127;
    // The clamp keeps the factor a normal float. Shifting f16 scales down could lose bits, so that is allowed
    // only if the layout keeps a copy of the given scales, which is also the only case that needs it.
    const int unit_shift = 127 - static_cast<int>(bits_of(layout.code_unit) >> 23);
    const int least_shift = is_half && !layout.keeps_given_scales ? 0 : unit_shift - 127;
    return std::clamp(layout.largest_scale_exponent - exponent, least_shift, unit_shift + 112);
  }

  /// Also stores the channel's rebasing, and with the first channel the layer's constants.
  GARFISH_HOST_DEVICE void store_epilogue(std::int64_t channel, GroupSummary groups) const {
    const std::int64_t output = layout.output_of(channel);
    const int shift = rebasing(output, groups);
    ChannelEpilogue epilogue{.factor = 1, .bias = 0};
    if (output < weights.outputs()) {
      epilogue = {.factor = groups.is_valid ? factor(output, shift) : std::numeric_limits<float>::quiet_NaN(),
                  .bias = weights.bias_of(output)};
    }
    store(packed + layout.epilogue_offset, channel, epilogue);
    store<std::int32_t>(packed + layout.rebasing_offset, channel, shift);
    if (has_one_fp8_scale()) store(packed + layout.cublas_scales_offset, output, epilogue.factor);
    if (channel == 0) store(packed + layout.constants_offset, 0, LayerConstants{weights.input_scale, 0});
  }

  /// The inputs that one scale in the packed buffer covers.
  [[nodiscard]] constexpr int scale_inputs() const { return layout.record_inputs() / layout.record_scales; }

  /// What a record holds of one group of one channel, before it is rebased. Padding has the middle code.
  struct GroupValues {
    float scale = 0;
    float offset = 0;
    int zero_point = 0;
  };

  template <class Format>
  GARFISH_HOST_DEVICE void store_group(std::byte* record, TilePosition place, GroupValues values,
                                       int shift) const {
    // There are no other types, and saying so keeps the code for them out of kernels.
    const DType dtype = layout.spec.activation_dtype == DType::f16 ? DType::f16 : DType::bf16;
    Format::store_scale(record, place, dtype, std::ldexp(values.scale, shift));
    if constexpr (is_integer<Format>) {
      std::byte* zeros = record + PackedLayout::record_scale_bytes;
      if (weights.scheme.zero_kind == ZeroKind::point) {
        store(zeros, place.channel, static_cast<std::uint8_t>(values.zero_point));
      } else if (weights.scheme.zero_kind == ZeroKind::offset) {
        const double offset = std::ldexp(double{values.offset} * layout.code_unit, shift);
        store_float(zeros, dtype, place.channel, static_cast<float>(offset));
      }
    }
  }

 private:
  /// Whether each row of FP8 has a single scale, which is then folded into the channel's factor.
  [[nodiscard]] constexpr bool has_one_fp8_scale() const {
    return weights.scheme.weight_type == WeightType::fp8 && !layout.has_tile_scales();
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float factor(std::int64_t output, int shift) const {
    const double scale = has_one_fp8_scale() ? weights.scale(output, 0) : std::ldexp(1.0, -shift);
    return static_cast<float>(scale / layout.code_unit * weights.channel_scale_of(output) *
                              weights.input_scale);
  }
};

struct PackEpilogues : PackingTask {
  [[nodiscard]] constexpr std::int64_t count() const { return layout.padded_channels(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t channel) const {
    const std::int64_t output = layout.output_of(channel);
    GroupSummary summary;
    for (std::int64_t group = 0; output < weights.outputs() && group < weights.groups(); ++group) {
      summary.add_scale(weights.scheme, weights.scale(output, group));
      summary.add_offset(layout, weights.offset(output, group));
      if (weights.scheme.zero_kind == ZeroKind::point)
        summary.add_zero_point(weights.middle_code(), weights.zero_point(output, group));
    }
    store_epilogue(channel, summary);
  }
};

/// Also writes the scales of FP8 weights that have several in a row.
struct PackRecords : PackingTask {
  [[nodiscard]] constexpr std::int64_t count() const {
    return std::int64_t{layout.padded_channels()} * (layout.padded_inputs() / scale_inputs());
  }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const auto channel = static_cast<int>(index % layout.padded_channels());
    const auto position = static_cast<int>(index / layout.padded_channels()) * scale_inputs();
    const std::int64_t output = layout.output_of(channel);
    const std::int64_t group = weights.group_of(position);
    GroupValues values{.zero_point = weights.middle_code()};
    if (output < weights.outputs() && position < weights.positions())
      values = {weights.scale(output, group), weights.offset(output, group),
                weights.zero_point(output, group)};
    const int shift = layout.rebasing(packed, channel);
    if (!layout.has_tile_scales()) {
      with_format(weights.scheme.weight_type, [&]<class Format>(Format) {
        store_group<Format>(packed + layout.record_offset(channel, position),
                            {channel % tile_channels, position}, values, shift);
      });
      return;
    }
    store(packed + layout.tile_scales_offset, index, std::ldexp(values.scale, shift));
    if (output % tile_inputs == 0) {
      store(packed + layout.cublas_scales_offset,
            output / tile_inputs * layout.cublas_scale_stride() + position / tile_inputs, values.scale);
    }
  }
};

/// Padding need not come out as a weight of zero, since every back end pads the activations with zeros.
struct PackCodes : PackingTask {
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
    if (output >= weights.outputs() || input < 0) return weights.middle_code();
    if (!raw_order) return weights.code(output, input);
    const int bits = load_bits(weights.codes.data, weights.codes.dtype, raw_order->slot_of({output, input}));
    return raw_order->is_signed ? bits ^ weights.middle_code() : bits;
  }

  GARFISH_HOST_DEVICE void pack_fp8_word(std::int64_t index) const {
    const std::int64_t output = index * 4 / layout.padded_inputs();
    std::uint32_t word = 0;
    for (int byte = 0; byte < 4; ++byte) {
      const E4m3 code{static_cast<std::uint8_t>(code_at(output, index * 4 % layout.padded_inputs() + byte))};
      word |= std::uint32_t{code.bits} << 8 * byte;
      // The kernels' conversion would turn this NaN into a number, so the channel's factor becomes NaN.
      if (code.is_nan())
        store(packed + layout.epilogue_offset, layout.channel_of(output) * 2, code.to_float());
    }
    store(packed, index, word);
  }
};

struct PackOrder : PackingTask {
  [[nodiscard]] constexpr std::int64_t count() const { return layout.padded_inputs(); }

  GARFISH_HOST_DEVICE void operator()(std::int64_t position) const {
    const std::int64_t input = weights.input_at(position);
    store(packed + layout.order_offset, position, static_cast<std::int32_t>(input));
    if (input >= 0) store(packed + layout.positions_offset, input, static_cast<std::int32_t>(position));
  }
};

}  // namespace garfish::detail
