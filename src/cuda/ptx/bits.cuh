#pragma once

#include <cstdint>

namespace garfish::detail::gpu {

/// `(value & mask) | more` in one instruction. With two constants the compiler would take two.
__device__ __forceinline__ std::uint32_t and_or(std::uint32_t value, std::uint32_t mask, std::uint32_t more) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(more));
  return result;
}

/// The bits of `one` where the mask is set, and of `other` elsewhere. With a constant mask the compiler would
/// take two instructions.
__device__ __forceinline__ std::uint32_t select_bits(std::uint32_t mask, std::uint32_t one,
                                                     std::uint32_t other) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(one), "r"(other));
  return result;
}

/// Each nibble of `selector` picks one of the eight bytes, or with 8 added, eight copies of its sign.
__device__ __forceinline__ std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high,
                                                       std::uint32_t selector) {
  std::uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

}  // namespace garfish::detail::gpu
