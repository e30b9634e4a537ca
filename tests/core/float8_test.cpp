#include "core/float8.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace garfish::detail {
namespace {

/// Each midpoint goes to the even code, and the floats beside it to their own sides.
template <class Small>
void expect_nearest_even(std::uint8_t last_code, std::uint8_t sign_bit) {
  for (std::uint8_t code = 0; code < last_code; ++code) {
    const auto next = static_cast<std::uint8_t>(code + 1);
    const float low = Small{code}.to_float();
    const float high = Small{next}.to_float();
    const float middle = (low + high) / 2;
    EXPECT_EQ(Small::from(low).bits, code);
    EXPECT_EQ(Small::from(std::nextafter(middle, low)).bits, code);
    EXPECT_EQ(Small::from(middle).bits, code % 2 == 0 ? code : next);
    EXPECT_EQ(Small::from(std::nextafter(middle, high)).bits, next);
    EXPECT_EQ(Small::from(-high).bits, next | sign_bit);
  }
  for (const float past : {Small::largest, Small::largest * 1.2F, std::numeric_limits<float>::infinity()})
    EXPECT_EQ(Small::from(past).bits, last_code);
}

TEST(Float8, EveryE4m3HasItsValue) {
  for (int code = 0; code < 127; ++code) {
    const float value = code < 8 ? std::ldexp(static_cast<float>(code), -9)
                                 : std::ldexp(static_cast<float>(8 + code % 8), code / 8 - 10);
    EXPECT_EQ(E4m3{static_cast<std::uint8_t>(code)}.to_float(), value);
    EXPECT_EQ(E4m3{static_cast<std::uint8_t>(code + 128)}.to_float(), -value);
  }
  EXPECT_TRUE(std::isnan(E4m3{0x7F}.to_float()));
  EXPECT_TRUE(std::isnan(E4m3{0xFF}.to_float()));
  EXPECT_TRUE(E4m3::from(std::nanf("")).is_nan());
}

TEST(Float8, EveryE2m1HasItsValue) {
  constexpr float values[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  for (std::uint8_t code = 0; code < 16; ++code)
    EXPECT_EQ(E2m1{code}.to_float(), code < 8 ? values[code] : -values[code - 8]);
}

TEST(Float8, EveryE8m0HasItsValue) {
  for (std::uint8_t code = 0; code < 255; ++code) {
    EXPECT_EQ(E8m0{code}.to_float(), std::ldexp(1.0F, code - 127));
    EXPECT_EQ(E8m0::from(E8m0{code}.to_float()).bits, code);
  }
  EXPECT_TRUE(std::isnan(E8m0{255}.to_float()));
}

TEST(Float8, RoundsToNearestEvenAndSaturates) {
  expect_nearest_even<E4m3>(0x7E, 0x80);
  expect_nearest_even<E2m1>(7, 8);
}

}  // namespace
}  // namespace garfish::detail
