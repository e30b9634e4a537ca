// Hopper's tactics for w4a8-fast multiply exactly the rounded weights, and lose only what short sums do.

#include "support/fast_w4a8.hpp"

#include <cmath>

#include "core/elements.hpp"
#include "cuda/runtime.hpp"
#include "diagnostics/output_check.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

class GpuFastW4a8 : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    if (detail::gpu::GpuProperties::of(gpu.index()).capability != 90)
      GTEST_SKIP() << "these tactics are Hopper's";
  }

  static std::vector<Weights> layers(std::int64_t outputs, std::int64_t inputs, DType dtype) {
    std::vector<Weights> all;
    for (const auto& [group_size, zero_kind] : {std::pair{128, ZeroKind::symmetric},
                                                {128, ZeroKind::point},
                                                {256, ZeroKind::point},
                                                {Scheme::whole_row, ZeroKind::symmetric}}) {
      const Scheme scheme{WeightType::int4_fast, group_size, zero_kind, InputRounding::fp8_static};
      all.push_back(random_weights({scheme, outputs, inputs, dtype, dtype}));
      all.back().input_scale = 0x1p-6F;
    }
    return all;
  }

  [[nodiscard]] std::vector<Linear> fast_tactics(const Weights& weights, DType dtype) const {
    std::vector<Linear> tactics = all_tactics(weights, dtype, gpu);
    std::erase_if(tactics,
                  [](const Linear& layer) { return !layer.tactic(1).name().starts_with("fast FP8"); });
    EXPECT_FALSE(tactics.empty()) << weights.scheme.description();
    return tactics;
  }

  const Device gpu = Device::cuda();
};

TEST_F(GpuFastW4a8, GivesEachRoundedWeightExactly) {
  constexpr std::int64_t outputs = 152;
  constexpr std::int64_t inputs = 1100;
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Tensor x(dtype, inputs, inputs, [](auto token, auto input) { return token == input ? 1 : 0; }, gpu);
    for (const Weights& weights : layers(outputs, inputs, dtype)) {
      const Tensor expected(dtype, inputs, outputs);
      dequantize(rounded_as_by_fast_kernel(weights, dtype), expected.view().transposed());
      const std::vector<float> values = values_of(expected.view());
      for (const Linear& layer : fast_tactics(weights, dtype)) {
        ASSERT_EQ(outputs_of(layer, x.view()), values)
            << layer.spec().description() << ", " << layer.tactic(1).name();
      }
    }
  }
}

TEST_F(GpuFastW4a8, LosesOnlyWhatShortSumsDo) {
  constexpr std::int64_t outputs = 40;
  constexpr std::int64_t tokens = 300;
  for (const auto& [dtype, inputs] :
       {std::pair{DType::f16, 1100}, {DType::bf16, 4096}, {DType::f16, 28672}}) {
    const Tensor x = Tensor::random(dtype, tokens, inputs, gpu);
    const Tensor y(dtype, tokens, outputs, gpu);
    // The sums make at most 0.6 of their unit, and the output's rounding less of its own.
    const double limit = 0x1p-14 * std::sqrt(inputs) + detail::unit_roundoff(dtype);
    for (const Weights& weights : layers(outputs, inputs, dtype)) {
      const detail::OutputCheck check(rounded_as_by_fast_kernel(weights, dtype).to(gpu), x.view(), 1,
                                      every_output);
      for (const Linear& layer : fast_tactics(weights, dtype)) {
        SCOPED_TRACE(layer.spec().description() + ", " + layer.tactic(1).name());
        poison(y.buffer());
        run(layer, x.view(), y.view());
        const Verification verdict = check(y.view());
        EXPECT_LE(verdict.worst_error, 1);
        ASSERT_LE(verdict.relative_error, limit);
      }
    }
  }
}

}  // namespace
}  // namespace garfish::testing
