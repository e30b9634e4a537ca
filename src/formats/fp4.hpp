#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/float16.hpp"
#include "core/host_device.hpp"
#include "formats/integer.hpp"

namespace garfish::detail {

/// e2m1 codes. Words lie as those of `Int4` do, but each half of a word has its four signs at the top, and
/// its magnitudes below them. Two of the four codes are then a shift and a mask away from being a bf16.
struct Fp4Codes {
  static constexpr int bits = 4;
  static constexpr int step_words = Int4::step_words;
  static constexpr int chunk_steps = Int4::chunk_steps;
  static constexpr int tile_words = Int4::tile_words;
  static constexpr int tile_code_bytes = Int4::tile_code_bytes;
  /// A record has 16 bits for each channel.
  static constexpr int record_inputs = 32;

  /// The bit positions, within a half of a word, of the code for register `reg`.
  static constexpr int sign_position(int reg) { return reg == 0 ? 15 : 11 + reg; }
  static constexpr int magnitude_position(int reg) { return reg == 3 ? 9 : 6 - 3 * reg; }

  template <class CodeAt>
  static GARFISH_HOST_DEVICE std::uint32_t pack_word(int word, const CodeAt& code_at) {
    const std::uint32_t nibbles = Int4::pack_word(word, code_at);
    std::uint32_t packed = 0;
    for (int reg = 0; reg < step_registers; ++reg) {
      packed |= (nibbles >> 4 * reg & 0x00070007) << magnitude_position(reg);
      packed |= (nibbles >> (4 * reg + 3) & 0x00010001) << sign_position(reg);
    }
    return packed;
  }

  static GARFISH_HOST_DEVICE int code_at(const void* tile, TilePosition position) {
    const FragmentSlot slot = slot_of(position);
    const std::uint32_t half = Int4::word_of(tile, slot) >> 16 * slot.half;
    return static_cast<int>((half >> magnitude_position(slot.reg) & 7) | (half >> sign_position(slot.reg) & 1)
                                                                             << 3);
  }
};

struct Mxfp4 : Fp4Codes, Scales16 {
  static constexpr WeightType type = WeightType::mxfp4;
  static constexpr std::array<std::int32_t, 1> group_sizes{32};

  /// What moving a code's bits into the activation type multiplies it by.
  static constexpr float code_unit(DType activation_dtype) {
    return activation_dtype == DType::f16 ? 0x1p-14F : 0x1p-126F;
  }
  static constexpr int largest_scale_exponent(DType activation_dtype) {
    return activation_dtype == DType::f16 ? 15 : 120;
  }
};

/// A record holds two scales for each channel, a byte each. The byte is the exponent and the top three
/// fraction bits of the f16 value of scale * 2^7. That factor makes even e4m3's subnormals normal.
struct Nvfp4 : Fp4Codes {
  static constexpr WeightType type = WeightType::nvfp4;
  static constexpr std::array<std::int32_t, 1> group_sizes{16};
  static constexpr bool rebases_scales = false;
  static constexpr int record_scales = 2;

  /// A sum is of activation * code * scale * this, whatever the activation type.
  static constexpr float weight_unit = 0x1p-7F;
  static constexpr float code_unit(DType /*activation_dtype*/) { return weight_unit; }

  static GARFISH_HOST_DEVICE void store_scale(std::byte* record, TilePosition position, DType /*dtype*/,
                                              float scale) {
    store(record, scale_byte(position), static_cast<std::uint8_t>(Half::from(scale * 0x1p7F).bits >> 7));
  }
  static GARFISH_HOST_DEVICE float load_scale(const std::byte* record, TilePosition position,
                                              DType /*dtype*/) {
    const auto byte = load<std::uint8_t>(record, scale_byte(position));
    return Half{static_cast<std::uint16_t>(byte << 7)}.to_float() * 0x1p-7F;
  }

 private:
  /// The offset of a weight's scale within its record.
  static constexpr int scale_byte(TilePosition position) {
    return position.channel * 2 + position.input / step_inputs % 2;
  }
};

}  // namespace garfish::detail
