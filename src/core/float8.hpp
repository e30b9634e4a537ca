#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/float16.hpp"
#include "core/host_device.hpp"

// The floating-point types of 8 bits and fewer, for host and device. Conversions round to nearest, ties to
// even, and saturate.

namespace garfish::detail {

/// A sign, then exponent and fraction bits as IEEE 754 has them, but with no infinity.
template <int ExponentBits, int FractionBits>
struct SmallFloat {
  static constexpr std::uint32_t sign_bit = 1U << (ExponentBits + FractionBits);
  static constexpr int least_exponent = 2 - (1 << (ExponentBits - 1));
  static constexpr int dropped_bits = 23 - FractionBits;
  static constexpr std::uint32_t rebias = std::uint32_t{126 + least_exponent} << 23;
  static constexpr float least_normal = 1.0F / (1 << -least_exponent);

  /// `value` is not NaN.
  static GARFISH_HOST_DEVICE std::uint8_t encode(float value, float largest) {
    const float magnitude = std::fmin(std::fabs(value), largest);
    const std::uint32_t sign = bits_of(value) >> 31 != 0 ? sign_bit : 0;
    // Floats from this one on are spaced as the subnormals are, so the addition does the rounding.
    constexpr float spacer = least_normal * (1 << dropped_bits);
    const std::uint32_t wide = bits_of(magnitude) - rebias;
    const std::uint32_t code =
        magnitude < least_normal
            ? bits_of(magnitude + spacer) - bits_of(spacer)
            : (wide + (1U << (dropped_bits - 1)) - 1 + (wide >> dropped_bits & 1)) >> dropped_bits;
    return static_cast<std::uint8_t>(sign | code);
  }

  static GARFISH_HOST_DEVICE float decode(std::uint32_t bits) {
    const std::uint32_t code = bits & (sign_bit - 1);
    const float magnitude = code >> FractionBits == 0
                                ? static_cast<float>(code) * (least_normal / (1 << FractionBits))
                                : float_from_bits((code << dropped_bits) + rebias);
    return (bits & sign_bit) != 0 ? -magnitude : magnitude;
  }
};

struct E4m3 {
  static constexpr float largest = 448;
  static constexpr float least_normal = 0x1p-6F;
  std::uint8_t bits;

  static GARFISH_HOST_DEVICE E4m3 from(float value) {
    return {std::isnan(value) ? std::uint8_t{0x7F} : SmallFloat<4, 3>::encode(value, largest)};
  }
  [[nodiscard]] constexpr bool is_nan() const { return (bits & 0x7F) == 0x7F; }
  [[nodiscard]] GARFISH_HOST_DEVICE float to_float() const {
    return is_nan() ? std::numeric_limits<float>::quiet_NaN() : SmallFloat<4, 3>::decode(bits);
  }
};

struct E2m1 {
  static constexpr float largest = 6;
  std::uint8_t bits;

  /// It has no NaN, and gives the largest magnitude for one.
  static GARFISH_HOST_DEVICE E2m1 from(float value) { return {SmallFloat<2, 1>::encode(value, largest)}; }
  [[nodiscard]] GARFISH_HOST_DEVICE float to_float() const { return SmallFloat<2, 1>::decode(bits); }
};

struct E8m0 {
  std::uint8_t bits;

  /// The exponent of `value`, which is exact for a power of two.
  static GARFISH_HOST_DEVICE E8m0 from(float value) {
    return {static_cast<std::uint8_t>(bits_of(value) >> 23)};
  }
  [[nodiscard]] GARFISH_HOST_DEVICE float to_float() const {
    if (bits == 0xFF) return std::numeric_limits<float>::quiet_NaN();
    return bits == 0 ? 0x1p-127F : float_from_bits(std::uint32_t{bits} << 23);
  }
};

}  // namespace garfish::detail
