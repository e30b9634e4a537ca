#pragma once

#include <cstdint>
#include <type_traits>

#include "core/float16.hpp"

// Arithmetic on two 16-bit floats in one register.

namespace garfish::detail::gpu {

template <class Element>
inline constexpr bool is_half = std::is_same_v<Element, Half>;

/// 2^low_exponent and 2^high_exponent, which must both be normal.
template <class Element>
constexpr std::uint32_t pair_of_powers(int low_exponent, int high_exponent) {
  constexpr int bias = is_half<Element> ? 15 : 127;
  constexpr int fraction_bits = is_half<Element> ? 10 : 7;
  return static_cast<std::uint32_t>((low_exponent + bias) | (high_exponent + bias) << 16) << fraction_bits;
}

template <class Element>
__device__ __forceinline__ std::uint32_t pair_fma(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result = 0;
  if constexpr (is_half<Element>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

/// An FMA, since Ampere has no multiply for bf16. Adding -0 changes nothing, and costs nothing.
template <class Element>
__device__ __forceinline__ std::uint32_t pair_multiply(std::uint32_t a, std::uint32_t b) {
  return pair_fma<Element>(a, b, 0x80008000);
}

/// An FMA, since Ampere has no add for bf16 either. The sum is rounded once.
template <class Element>
__device__ __forceinline__ std::uint32_t pair_add(std::uint32_t a, std::uint32_t b) {
  return pair_fma<Element>(a, pair_of_powers<Element>(0, 0), b);
}

/// One half of a pair in both halves. Written this way, it folds into the instruction that uses it.
__device__ __forceinline__ std::uint32_t pair_broadcast(std::uint32_t pair, int half) {
  std::uint32_t result = 0;
  if (half == 0) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
        : "=r"(result)
        : "r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
        : "=r"(result)
        : "r"(pair));
  }
  return result;
}

template <class Element>
__device__ __forceinline__ float2 floats_from_pair(std::uint32_t pair) {
  if constexpr (!is_half<Element>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return {Half{static_cast<std::uint16_t>(pair)}.to_float(),
          Half{static_cast<std::uint16_t>(pair >> 16)}.to_float()};
}

template <class Element>
__device__ __forceinline__ std::uint32_t pair_from_floats(float low, float high) {
  std::uint32_t pair = 0;
  if constexpr (is_half<Element>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// Two pairs of f16 as four e4m3, from the lowest byte up.
__device__ __forceinline__ std::uint32_t fp8_from_pairs(std::uint32_t low, std::uint32_t high) {
  std::uint32_t bytes = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "r"(low), "r"(high));
  return bytes;
}

}  // namespace garfish::detail::gpu
