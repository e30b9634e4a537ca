#pragma once

#include <cstdint>

#include "cuda/ptx/pairs.cuh"
#include "formats/integer.hpp"

namespace garfish::detail::gpu {

/// Turns integer codes into 16-bit floats. The low byte of such a float, taken alone, has a value proportional to
/// that byte: a subnormal, or for bf16 the first binade after them. So a mask makes two codes two tiny floats,
/// with no shift for a byte's high nibble, and one FMA both magnifies them and subtracts the zero point:
///
///   (code - zero) * code_unit = tiny_codes * magnifier + negated_zeros,  exactly.
template <class Format, class Element>
struct Conversion {
  /// The largest power of two, 2^15 or 2^127.
  static constexpr std::uint32_t largest_power = is_half<Element> ? 0x7800 : 0x7F00;
  static constexpr std::uint32_t sixteenth_of_it = is_half<Element> ? 0x6800 : 0x7D00;
  /// For the even and the odd channel. The odd one has the high nibbles.
  static constexpr std::uint32_t magnifiers = (Format::bits == 4 ? sixteenth_of_it : largest_power) << 16 | largest_power;

  /// Register `reg` of the step whose words these are.
  static __device__ __forceinline__ std::uint32_t tiny_codes(const std::uint32_t* words, int reg) {
    if constexpr (Format::bits == 4) {
      return words[0] >> 8 * (reg / 2) & 0x000F000FU << 4 * (reg % 2);
    } else {
      return __byte_perm(words[reg / 2], 0, reg % 2 == 0 ? 0x4240 : 0x4341);
    }
  }

  /// From the bytes of the even and the odd channel's zero points.
  static __device__ __forceinline__ std::uint32_t negated_zeros(std::uint32_t points) {
    return pair_multiply<Element>(__byte_perm(points, 0, 0x4140), (0x8000 | largest_power) * 0x10001);
  }

  /// The same for the middle code: -2^3 or -2^7, times 2^-9 or 2^-6.
  static constexpr std::uint32_t negated_middles =
      (0x8000 | (is_half<Element> ? (15 - 9 + Format::bits - 1) << 10 : (127 - 6 + Format::bits - 1) << 7)) * 0x10001U;
};

}  // namespace garfish::detail::gpu
