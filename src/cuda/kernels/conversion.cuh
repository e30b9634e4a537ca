#pragma once

#include <cstdint>

#include "cuda/ptx/pairs.cuh"
#include "formats/integer.hpp"

namespace garfish::detail::gpu {

/// Turns integer codes into 16-bit floats. The low byte of such a float, taken alone, has a value
/// proportional to that byte: a subnormal, or for bf16 the first binade after them. So a mask makes two codes
/// two tiny floats, with no shift for a byte's high nibble, and one FMA both magnifies them and subtracts the
/// zero point:
///
///   (code - zero) * code_unit = tiny_codes * magnifier + negated_zeros,  exactly.
template <class Format, class Element>
struct Conversion {
  static constexpr int largest_exponent = is_half<Element> ? 15 : 127;
  static constexpr int unit_exponent = is_half<Element> ? -9 : -6;
  static constexpr std::uint32_t sign_bits = 0x80008000;

  /// For the even and the odd channel. The odd one has the high nibbles, which are 16 times as large already.
  static constexpr std::uint32_t magnifiers =
      pair_of_powers<Element>(largest_exponent, largest_exponent - (Format::bits == 4 ? 4 : 0));
  /// `negated_zeros` of the middle code.
  static constexpr std::uint32_t negated_middles =
      sign_bits | pair_of_powers<Element>(Format::bits - 1 + unit_exponent, Format::bits - 1 + unit_exponent);
  /// `magnifiers` and `negated_middles` for `recentered` codes.
  static constexpr std::uint32_t byte_magnifiers =
      pair_of_powers<Element>(largest_exponent, largest_exponent);
  static constexpr std::uint32_t negated_centers =
      sign_bits | pair_of_powers<Element>(4 + unit_exponent, 4 + unit_exponent);

  /// The even or the odd bytes of a word.
  static __device__ __forceinline__ std::uint32_t tiny_bytes(std::uint32_t word, int parity) {
    return __byte_perm(word, 0, parity == 0 ? 0x4240 : 0x4341);
  }

  /// The four 4-bit codes of the even or the odd channel, each in a byte and moved so that its zero point is
  /// 16. None becomes negative, so no byte borrows from the next.
  static __device__ __forceinline__ std::uint32_t recentered(std::uint32_t word, std::uint32_t points,
                                                             int parity) {
    const std::uint32_t change = 0x10101010 - __byte_perm(points, 0, 0x1111 * parity);
    return ((word & 0x0F0F0F0FU << 4 * parity) >> 4 * parity) + change;
  }

  /// The tiny floats for register `reg` of a step's fragment. `words` are the lane's codes for that step.
  static __device__ __forceinline__ std::uint32_t tiny_codes(const std::uint32_t* words, int reg) {
    if constexpr (Format::bits == 4) {
      return words[0] >> 8 * (reg / 2) & 0x000F000FU << 4 * (reg % 2);
    } else {
      return tiny_bytes(words[reg / 2], reg % 2);
    }
  }

  /// The FMA's addends, from the one-byte zero points of the even and the odd channel.
  static __device__ __forceinline__ std::uint32_t negated_zeros(std::uint32_t points) {
    return pair_multiply<Element>(__byte_perm(points, 0, 0x4140), sign_bits | byte_magnifiers);
  }
};

}  // namespace garfish::detail::gpu
