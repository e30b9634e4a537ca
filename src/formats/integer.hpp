#pragma once

#include <array>
#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "formats/scales16.hpp"
#include "formats/tile.hpp"
#include "garfish/scheme.hpp"

namespace garfish::detail {

/// Unsigned integer codes. A register's two codes sit 16 bits apart in a word, so one mask extracts both.
template <int Bits>
struct IntegerFormat : Scales16 {
  static constexpr WeightType type = Bits == 4 ? WeightType::int4 : WeightType::int8;
  static constexpr std::array<std::int32_t, 6> group_sizes{16, 32, 64, 128, 256, Scheme::whole_row};
  static constexpr int bits = Bits;
  static constexpr std::uint32_t max_code = (1U << Bits) - 1;
  /// The zero point of schemes that store none.
  static constexpr int middle_code = 1 << (Bits - 1);
  static constexpr int word_registers = 16 / Bits;
  static constexpr int step_words = step_registers / word_registers;
  static constexpr int chunk_steps = chunk_words / step_words;
  static constexpr int tile_words = tile_channels * tile_inputs * Bits / 32;
  static constexpr int tile_code_bytes = tile_words * 4;

  /// Builds word `word` of a tile from `code_at(TilePosition)`.
  template <class CodeAt>
  static GARFISH_HOST_DEVICE std::uint32_t pack_word(int word, const CodeAt& code_at) {
    const int lane = word / chunk_words % warp_lanes;
    const int lane_word = word / (warp_lanes * chunk_words) * chunk_words + word % chunk_words;
    std::uint32_t packed = 0;
    for (int field = 0; field < 2 * word_registers; ++field) {
      const FragmentSlot slot{.lane = lane,
                              .step = lane_word / step_words,
                              .reg = lane_word % step_words * word_registers + field % word_registers,
                              .half = field / word_registers};
      packed |= static_cast<std::uint32_t>(code_at(position_of(slot))) << field * Bits;
    }
    return packed;
  }

  static GARFISH_HOST_DEVICE std::uint32_t word_of(const void* tile, FragmentSlot slot) {
    const int lane_word = slot.step * step_words + slot.reg / word_registers;
    return load<std::uint32_t>(
        tile, (lane_word / chunk_words * warp_lanes + slot.lane) * chunk_words + lane_word % chunk_words);
  }

  static GARFISH_HOST_DEVICE int code_at(const void* tile, TilePosition position) {
    const FragmentSlot slot = slot_of(position);
    const int field = slot.half * word_registers + slot.reg % word_registers;
    return static_cast<int>(word_of(tile, slot) >> field * Bits & max_code);
  }

  /// What converting `code - zero` to the activation type multiplies it by: the type's least subnormal times
  /// its greatest power of two. In f16 the result is below 1, so no scale can make a weight overflow.
  static constexpr float code_unit(DType activation_dtype) {
    return activation_dtype == DType::f16 ? 0x1p-9F : 0x1p-6F;
  }

  /// Where rebasing puts a channel's largest scale. In f16 that is near the top of the range, so that small
  /// weights stay clear of the subnormals. In bf16 it is below 2, so that kernels can multiply it by 2^127.
  static constexpr int largest_scale_exponent(DType activation_dtype) {
    return activation_dtype == DType::f16 ? 14 : 0;
  }
};

using Int4 = IntegerFormat<4>;
using Int8 = IntegerFormat<8>;

template <class Format>
inline constexpr bool is_integer = requires { Format::middle_code; };

}  // namespace garfish::detail
