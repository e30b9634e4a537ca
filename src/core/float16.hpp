#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/host_device.hpp"
#include "garfish/matrix.hpp"

// The two 16-bit floating-point types, for host and device. Conversions round to nearest, ties to even.

namespace garfish::detail {

GARFISH_HOST_DEVICE std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<std::uint32_t>(value);
#endif
}

GARFISH_HOST_DEVICE float float_from_bits(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

struct Half {
  static constexpr DType dtype = DType::f16;
  std::uint16_t bits;

  static GARFISH_HOST_DEVICE Half from(float value) {
#ifdef __CUDA_ARCH__
    Half result{};
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#else
    const std::uint32_t sign = bits_of(value) >> 16 & 0x8000;
    const std::uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
    if (std::isnan(value)) return {0x7FFF};
    if (magnitude >= bits_of(65520.0F)) return {static_cast<std::uint16_t>(sign | 0x7C00)};
    if (magnitude < bits_of(0x1p-14F)) {
      // Floats in [0.5, 1) are spaced as subnormal halves are, so the addition does the rounding.
      return {static_cast<std::uint16_t>(sign | (bits_of(std::fabs(value) + 0.5F) - bits_of(0.5F)))};
    }
    const std::uint32_t rebiased = magnitude - ((127U - 15U) << 23);
    return {static_cast<std::uint16_t>(sign | (rebiased + 0xFFF + (rebiased >> 13 & 1)) >> 13)};
#endif
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float to_float() const {
#ifdef __CUDA_ARCH__
    float value = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t sign = (bits & 0x8000U) << 16;
    const std::uint32_t magnitude = bits & 0x7FFFU;
    if (magnitude >= 0x7C00) return float_from_bits(sign | 0x7F800000 | magnitude << 13);
    if (magnitude < 0x400) return float_from_bits(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
    return float_from_bits(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
#endif
  }
};

struct BFloat16 {
  static constexpr DType dtype = DType::bf16;
  std::uint16_t bits;

  static GARFISH_HOST_DEVICE BFloat16 from(float value) {
#ifdef __CUDA_ARCH__
    BFloat16 result{};
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#else
    if (std::isnan(value)) return {0x7FFF};
    const std::uint32_t wide = bits_of(value);
    return {static_cast<std::uint16_t>((wide + 0x7FFF + (wide >> 16 & 1)) >> 16)};
#endif
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float to_float() const {
    return float_from_bits(static_cast<std::uint32_t>(bits) << 16);
  }
};

/// Lets code that is written for `Half` and `BFloat16` take f32 as well.
struct Single {
  static constexpr DType dtype = DType::f32;
  float value;

  static constexpr Single from(float given) { return {given}; }
  [[nodiscard]] constexpr float to_float() const { return value; }
};

/// `value` rounded to f32, f16 or bf16.
GARFISH_HOST_DEVICE float round_to(DType dtype, float value) {
  if (dtype == DType::f16) return Half::from(value).to_float();
  if (dtype == DType::bf16) return BFloat16::from(value).to_float();
  return value;
}

/// A float that rounds to `dtype` as `value` itself would. Rounding to the nearest float could land on a tie
/// of a 16-bit type; rounding to the neighbour with an odd last bit cannot.
GARFISH_HOST_DEVICE float narrow_for(DType dtype, double value) {
  const auto nearest = static_cast<float>(value);
  const std::uint32_t bits = bits_of(nearest);
  if (dtype == DType::f32 || nearest == value || bits % 2 == 1 || !std::isfinite(nearest)) return nearest;
  return float_from_bits(std::fabs(nearest) < std::fabs(value) ? bits + 1 : bits - 1);
}

/// The largest relative error of rounding to f32, f16 or bf16.
constexpr double unit_roundoff(DType dtype) {
  if (dtype == DType::f32) return 0x1p-24;
  return dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
}

}  // namespace garfish::detail
