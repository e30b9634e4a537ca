#include <gmock/gmock.h>

#include "garfish/tuning.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

class BatchInvariance : public DeviceTest {
 protected:
  /// A row has the bits that it has alone, at several places in batches of several sizes, in each of
  /// `layers`.
  static void expect_one_result(const std::vector<Linear>& layers, const std::vector<std::int64_t>& sizes) {
    const LayerSpec& spec = layers.front().spec();
    const Tensor row = Tensor::random(spec.activation_dtype, 1, spec.inputs, device(), 77);
    const std::vector<float> alone = outputs_of(layers.front(), row.view());
    for (const std::int64_t tokens : sizes) {
      const Tensor x = Tensor::random(spec.activation_dtype, tokens, spec.inputs, device());
      const Tensor y(spec.activation_dtype, tokens, spec.outputs, device());
      const std::array<std::int64_t, 3> places{0, tokens * 2 / 5, tokens - 1};
      for (const std::int64_t place : places) convert(row.view(), row_of(x, place));
      for (const Linear& layer : layers) {
        poison(y.buffer());
        run(layer, x.view(), y.view());
        for (const std::int64_t place : places) {
          ASSERT_EQ(values_of(row_of(y, place)), alone) << spec.description() << ", row " << place << " of "
                                                        << tokens << ", " << layer.tactic(tokens).name();
        }
      }
    }
  }

  static Matrix row_of(const Tensor& tensor, std::int64_t row) {
    const Matrix& all = tensor.view();
    return {tensor.buffer().data() + row * all.columns * bit_width(all.dtype) / 8,
            all.dtype,
            {all.columns},
            all.device};
  }
};
GARFISH_ON_EACH_DEVICE(BatchInvariance);

/// Halves show a change in the order of the sums eight times as often as bf16 does.
TEST_P(BatchInvariance, HoldsForEveryTacticThatACacheCouldChoose) {
  const bool is_gpu = device().is_cuda();
  const std::int64_t outputs = is_gpu ? 4100 : 50;
  std::vector<LayerSpec> specs{{{}, outputs, 1500, DType::f16},
                               {{WeightType::int8, 32, ZeroKind::point}, 2 * outputs + 9, 700, DType::bf16},
                               {Scheme::parse("w4a8"), outputs / 4, 1500, DType::f16},
                               {Scheme::parse("fp8"), outputs / 4, 700, DType::f16},
                               {Scheme::parse("nvfp4"), outputs / 4, 700, DType::f16, DType::e4m3},
                               {Scheme::parse("f16"), outputs / 4, is_gpu ? 8192 : 500, DType::f16}};
  if (!is_gpu) specs.push_back({Scheme::parse("f32"), outputs, 500, DType::f32});
  for (const LayerSpec& spec : specs) {
    const Weights weights = sample_weights(spec, device());
    for (const bool portable : {false, true}) {
      if (portable && is_gpu && spec.scheme.is_dense()) continue;
      const Linear layer(weights, spec.activation_dtype, device(),
                         {.portable = portable, .batch_invariant = true});
      EXPECT_TRUE(passed(verify(layer, weights, 9)));
      std::vector<Linear> layers{layer};
      for (const Tactic& tactic : layer.tactics(1)) layers.push_back(layer.with_tactic(tactic));
      expect_one_result(layers, {1, 7, 64, 513, is_gpu ? 4096 : 100});
    }
  }
}

TEST_P(BatchInvariance, TuningChangesNoBit) {
  const LayerSpec spec{{}, device().is_cuda() ? 8192 : 512, 1024, DType::f16};
  const Weights weights = sample_weights(spec, device());
  LinearOptions options{.cache = TuningCache::in_memory()};
  const TuneOptions few_tokens{.max_tokens = 4, .budget_seconds = 1000};
  tune(spec, device(), options, {.max_tokens = 1, .budget_seconds = 1000});
  options.batch_invariant = true;
  const Linear untuned(weights, DType::f16, device(), options);
  EXPECT_FALSE(untuned.is_tuned(1));
  tune(spec, device(), options, few_tokens);
  const Linear tuned(weights, DType::f16, device(), options);
  EXPECT_TRUE(tuned.is_tuned(4));
  expect_one_result({untuned, tuned}, {1, 4, 30});
}

class GpuBatchInvariance : public GpuTest {};

TEST_F(GpuBatchInvariance, IsRefusedWhereOnlyCublasRuns) {
  const Weights weights = random_weights({Scheme::parse("f32"), 16, 16, DType::f32});
  EXPECT_THAT([&] { Linear(weights, DType::f32, Device::cuda(), {.batch_invariant = true}); },
              refuses(ErrorCode::unsupported, "f32 layers cannot be batch-invariant"));
}

}  // namespace
}  // namespace garfish::testing
