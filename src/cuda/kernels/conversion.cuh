#pragma once

#include <cstdint>

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/pairs.cuh"
#include "formats/integer.hpp"

// Turns codes into levels, (code - zero) * code_unit, exactly. A code is masked into the fraction of a
// constant, and the same constant holding the zero point is subtracted. Folding that subtraction into the
// scale's FMA would save an instruction but shift whole groups by up to half a level.
//
// Each specialization has:
//   negated_zeros(points)   the pair to add, from the bytes of a lane's even and odd channel
//   biased(words, reg)      the pair to add it to, from the words of one step

namespace garfish::detail::gpu {

template <class Format, class Element>
struct Conversion;

/// Bytes 0 and 1 of `points` in the low bytes of the two halves, beneath `high_byte`.
__device__ __forceinline__ std::uint32_t spread_bytes(std::uint32_t points, std::uint32_t high_byte) {
  return __byte_perm(points, high_byte, 0x4140);
}

/// 0x4300 is 128, where a last place is 1. Seven fraction bits have room for just one nibble.
template <>
struct Conversion<Int4, BFloat16> {
  static __device__ std::uint32_t negated_zeros(std::uint32_t points) { return spread_bytes(points, 0xC3); }

  static __device__ std::uint32_t biased(const std::uint32_t* words, int reg) {
    return mask_and_flip<0x000F000F, 0x43004300>(words[0] >> 4 * reg);
  }
};

/// 0x5400 is 64, where a last place is 1/16, and 0x4400 is 4, where bit 4 is. So the odd channel's nibbles
/// need no shift of their own.
template <>
struct Conversion<Int4, Half> {
  static __device__ std::uint32_t negated_zeros(std::uint32_t points) {
    return mask_and_flip<0x00F0000F, 0xC400D400>(points * 0x1001);
  }

  static __device__ std::uint32_t biased(const std::uint32_t* words, int reg) {
    const std::uint32_t bytes = words[0] >> 8 * (reg / 2);
    return reg % 2 == 0 ? mask_and_flip<0x000F000F, 0x54005400>(bytes)
                        : mask_and_flip<0x00F000F0, 0x44004400>(bytes);
  }
};

/// 0x4400 is 4, where a last place is 1/256.
template <>
struct Conversion<Int8, Half> {
  static __device__ std::uint32_t negated_zeros(std::uint32_t points) { return spread_bytes(points, 0xC4); }

  static __device__ std::uint32_t biased(const std::uint32_t* words, int reg) {
    return __byte_perm(words[reg / 2], 0x44, reg % 2 == 0 ? 0x4240 : 0x4341);
  }
};

/// A byte does not fit the fraction. But byte - 128 is (128 + its low 7 bits) - (128 if its top bit is set,
/// else 256), and that bit is just where it turns 256 into 128.
template <>
struct Conversion<Int8, BFloat16> {
  static __device__ std::uint32_t centred(std::uint32_t bytes) {
    return pair_add<BFloat16>(mask_and_flip<0x007F007F, 0x43004300>(bytes),
                              mask_and_flip<0x00800080, 0xC380C380>(bytes));
  }

  static __device__ std::uint32_t negated_zeros(std::uint32_t points) {
    return centred(spread_bytes(points, 0)) ^ 0x80008000;
  }

  static __device__ std::uint32_t biased(const std::uint32_t* words, int reg) {
    return centred(words[reg / 2] >> 8 * (reg % 2));
  }
};

}  // namespace garfish::detail::gpu
