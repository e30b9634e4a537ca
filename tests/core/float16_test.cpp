#include "core/float16.hpp"

#include <gtest/gtest.h>

#include <limits>

namespace garfish::detail {
namespace {

template <class Type>
class SixteenBitFloat : public ::testing::Test {};
using Types = ::testing::Types<Half, BFloat16>;
TYPED_TEST_SUITE(SixteenBitFloat, Types, );

TYPED_TEST(SixteenBitFloat, EveryValueSurvivesARoundTrip) {
  for (int bits = 0; bits < 65536; ++bits) {
    const float value = TypeParam{static_cast<std::uint16_t>(bits)}.to_float();
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(TypeParam::from(value).to_float()));
    } else {
      ASSERT_EQ(TypeParam::from(value).bits, bits);
    }
  }
}

TYPED_TEST(SixteenBitFloat, RoundsToNearestWithTiesToEven) {
  for (std::uint16_t bits = 0; std::isfinite(TypeParam{static_cast<std::uint16_t>(bits + 1)}.to_float());
       ++bits) {
    const float low = TypeParam{bits}.to_float();
    const float high = TypeParam{static_cast<std::uint16_t>(bits + 1)}.to_float();
    const float tie = low + (high - low) / 2;
    ASSERT_EQ(TypeParam::from(tie).bits, bits + bits % 2);
    ASSERT_EQ(TypeParam::from(std::nextafter(tie, low)).bits, bits);
    ASSERT_EQ(TypeParam::from(std::nextafter(tie, high)).bits, bits + 1);
  }
}

TEST(Half, HasTheStandardValues) {
  EXPECT_EQ(Half{0x3C00}.to_float(), 1);
  EXPECT_EQ(Half{0x8001}.to_float(), -0x1p-24F);
  EXPECT_EQ(round_to(DType::f16, 65519), 65504);
  EXPECT_EQ(round_to(DType::f16, 65520), std::numeric_limits<float>::infinity());
}

TEST(NarrowFor, AvoidsRoundingTwice) {
  const double just_past_a_tie = 1 + 0x1p-8 + 0x1p-40;
  EXPECT_EQ(round_to(DType::bf16, static_cast<float>(just_past_a_tie)), 1);
  EXPECT_EQ(round_to(DType::bf16, narrow_for(DType::bf16, just_past_a_tie)), 1 + 0x1p-7F);
  EXPECT_EQ(round_to(DType::bf16, narrow_for(DType::bf16, -just_past_a_tie)), -1 - 0x1p-7F);
}

}  // namespace
}  // namespace garfish::detail
