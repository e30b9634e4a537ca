// Every test of a kernel relies on the reference's judgement, so these test the judge.

#include <limits>

#include "diagnostics/output_check.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

class Judge : public DeviceTest {
 protected:
  /// Judges y, which is 3 * 0.5 * 4 * 2 = 12 when x is 2, but for one output.
  static Verification judge_with(float last_output, std::int64_t max_products = every_output,
                                 float x_value = 2) {
    const Weights weights =
        weights_of({}, 5, 4, [](auto, auto) { return 3; }, [](auto, auto) { return 0.5F; }).to(device());
    const Tensor x(DType::f16, 3, 4, [=](auto, auto) { return x_value; }, device());
    const Tensor y(
        DType::f16, 3, 5,
        [=](auto row, auto column) { return row == 2 && column == 4 ? last_output : 6 * x_value; }, device());
    return detail::OutputCheck(weights, x.view(), 1, max_products)(y.view());
  }
};
GARFISH_ON_EACH_DEVICE(Judge);

TEST_P(Judge, PassesTheExactResult) {
  const Verification result = judge_with(12);
  EXPECT_TRUE(result.passed);
  EXPECT_EQ(result.worst_error, 0);
  EXPECT_EQ(result.compared, 15);
}

TEST_P(Judge, AllowsOneLastPlaceButNotFour) {
  EXPECT_TRUE(judge_with(12 + 0x1p-7F).passed);
  EXPECT_FALSE(judge_with(12 + 0x1p-5F).passed);
}

TEST_P(Judge, FailsWhatIsWronglyNotFinite) {
  EXPECT_FALSE(judge_with(std::nanf("")).passed);
  EXPECT_FALSE(judge_with(infinity).passed);
}

TEST_P(Judge, PassesARealOverflowOfTheRightSign) {
  EXPECT_TRUE(judge_with(infinity, every_output, 20000).passed);
  EXPECT_FALSE(judge_with(-infinity, every_output, 20000).passed);
}

TEST_P(Judge, FindsAnUnwrittenOutputThatItDidNotSample) {
  const Verification result = judge_with(std::nanf(""), 4);
  EXPECT_EQ(result.compared, 1);
  EXPECT_EQ(result.total, 15);
  EXPECT_FALSE(result.passed);
}

TEST_P(Judge, FailsScalesThatAreOffByLessThanTheBoundCanSee) {
  const LayerSpec spec{.scheme = {}, .outputs = 64, .inputs = 8192};
  const Weights weights = random_weights(spec);
  Weights shifted = weights;
  const std::vector<float> scales = values_of(weights.scales);
  set_part(shifted, &Weights::scales,
           {DType::bf16, 64, 64, [&](auto row, auto group) { return 1.04F * scales[row * 64 + group]; }});
  const Verification result = verify(Linear(shifted, DType::bf16, device()), weights, 4);
  EXPECT_LT(result.worst_error, 1);
  EXPECT_FALSE(result.passed);
}

}  // namespace
}  // namespace garfish::testing
