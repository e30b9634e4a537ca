#pragma once

#include <cstdint>
#include <string_view>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/raw_layout.hpp"

// A buffer of codes is a row of slots: bytes, or halves of bytes with the even slot in the low one.

namespace garfish::detail {

struct CodePlace {
  std::int64_t channel;
  std::int64_t input;
};

/// Which slot holds which code, and back.
struct SlotOrder {
  enum class Kind : std::int32_t {
    strided,
    paired,       ///< A byte holds two neighbouring channels, and bytes run along the inputs.
    interleaved,  ///< For the register fragments of TensorRT-LLM's kernels.
  };

  Kind kind;
  std::int64_t inputs;
  bool is_signed;
  // For `strided`. `place_of` works only if one stride is 1 and there are no gaps.
  std::int64_t channel_stride = 0;
  std::int64_t input_stride = 0;
  // For `interleaved`.
  int word_slots = 0;     ///< Slots in a 32-bit word.
  int run = 0;            ///< Consecutive inputs that stay together when a block of four words is permuted.
  int tile_channels = 1;  ///< Channels that are interleaved.
  int tile_inputs = 1;    ///< Inputs of one channel before those of the next.

  [[nodiscard]] constexpr int block() const { return 4 * word_slots; }

  [[nodiscard]] constexpr std::int64_t slot_of(CodePlace place) const {
    const auto [channel, input] = place;
    if (kind == Kind::strided) return channel * channel_stride + input * input_stride;
    if (kind == Kind::paired) return (channel / 2 * inputs + input) * 2 + channel % 2;
    // The runs of a block are dealt out to its four words in turn.
    const auto offset = static_cast<int>(input % block());
    const int element = offset / (4 * run) * run + offset % run;
    const std::int64_t word_start = input - offset + offset / run % 4 * word_slots;
    // A word has its even elements in its low half.
    const std::int64_t position = word_start + element / 2 + element % 2 * (word_slots / 2);
    const std::int64_t turn = position / tile_inputs * tile_channels + channel % tile_channels;
    return (channel - channel % tile_channels) * inputs + turn * tile_inputs + position % tile_inputs;
  }

  [[nodiscard]] constexpr CodePlace place_of(std::int64_t slot) const {
    if (kind == Kind::paired) return {slot / 2 / inputs * 2 + slot % 2, slot / 2 % inputs};
    if (kind == Kind::strided) {
      if (input_stride == 1 && channel_stride == inputs) return {slot / inputs, slot % inputs};
      return {slot % input_stride, slot / input_stride};
    }
    const std::int64_t band = tile_channels * inputs;
    const std::int64_t turn = slot % band / tile_inputs;
    const std::int64_t position = turn / tile_channels * tile_inputs + slot % tile_inputs;
    const auto offset = static_cast<int>(position % block());
    const int half = word_slots / 2;
    const int element = offset % half * 2 + offset % word_slots / half;
    return {slot / band * tile_channels + turn % tile_channels,
            position - offset + (element / run * 4 + offset / word_slots) * run + element % run};
  }
};

/// What errors call the codes.
inline constexpr std::string_view codes_role = "the matrix of codes";

SlotOrder strided_order(const ConstMatrix& codes);

/// Throws unless the layout takes codes of this type and shape.
SlotOrder raw_order(const ConstMatrix& codes, RawLayout layout);

/// Fills each byte of one buffer of codes from another that has them in a different order.
struct ReorderCodes {
  const void* from;
  SlotOrder from_order;
  void* to;
  SlotOrder to_order;
  int bits;
  std::int64_t bytes;

  [[nodiscard]] constexpr std::int64_t count() const { return bytes; }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const int byte_slots = 8 / bits;
    const int sign_flip = from_order.is_signed != to_order.is_signed ? 1 << (bits - 1) : 0;
    int byte = 0;
    for (int half = 0; half < byte_slots; ++half) {
      const std::int64_t bit = from_order.slot_of(to_order.place_of(index * byte_slots + half)) * bits;
      const int code = load<std::uint8_t>(from, bit / 8) >> bit % 8 & ((1 << bits) - 1);
      byte |= (code ^ sign_flip) << half * bits;
    }
    store(to, index, static_cast<std::uint8_t>(byte));
  }
};

struct UnswizzleScales {
  const void* from;
  Matrix to;

  [[nodiscard]] constexpr std::int64_t count() const { return to.rows * to.columns; }

  GARFISH_HOST_DEVICE void operator()(std::int64_t index) const {
    const std::int64_t row = index / to.columns;
    const std::int64_t group = index % to.columns;
    store(to.data, element_index(to, row, group),
          load<std::uint8_t>(from, swizzled_scale_index(row, group, to.columns)));
  }
};

}  // namespace garfish::detail
