// Layers with dense weights.

#include <gmock/gmock.h>

#include "diagnostics/output_check.hpp"
#include "garfish/quantize.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

using ::testing::Each;

class DenseLayer : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(DenseLayer);

TEST_P(DenseLayer, IsWithinTheBound) {
  for (const auto& [outputs, inputs] : {std::pair{72, 1100}, {1, 1}, {37, 301}, {256, 128}}) {
    for (LayerSpec spec : dense_schemes(outputs, inputs)) {
      spec.has_bias = outputs != 256;
      spec.has_pre_scale = outputs == 37;
      expect_all_tactics_right(random_weights(spec), spec.activation_dtype, device(), {1, 5, 70}, 0.75F);
    }
  }
}

TEST_P(DenseLayer, TakesInputsByOutputsAndPutsEachWeightInItsPlace) {
  constexpr std::int64_t outputs = 40;
  constexpr std::int64_t inputs = 150;
  const ValueAt weight_at = [](auto input, auto channel) {
    return static_cast<float>((input * 7 + channel * 3) % 251);
  };
  const ValueAt identity = [](auto row, auto column) { return row == column ? 1.0F : 0.0F; };
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    const Tensor values(dtype, inputs, outputs, weight_at, device());
    const Tensor x(dtype, inputs, inputs, identity, device());
    for (const Linear& layer : all_tactics(Weights::dense(values.view().transposed()), dtype, device())) {
      ASSERT_EQ(outputs_of(layer, x.view()), values_of(values.view())) << layer.tactic(1).name();
    }
  }
}

TEST_P(DenseLayer, F32KeepsEveryBit) {
  constexpr float needs_24_bits = 1 + 0x1p-23F;
  const Tensor values(DType::f32, 256, 256,
                      [](auto row, auto column) { return row == column ? needs_24_bits : 0; });
  const Tensor x(DType::f32, 256, 256, [](auto, auto) { return 2; }, device());
  for (const Linear& layer : all_tactics(Weights::dense(values.view()), DType::f32, device())) {
    EXPECT_THAT(outputs_of(layer, x.view()), Each(2 * needs_24_bits)) << layer.tactic(1).name();
  }
}

TEST_P(DenseLayer, VerifyingF32FailsAtTheErrorOfTf32) {
  Weights weights = random_weights(dense_schemes(32, 8192).front());
  ASSERT_EQ(weights.scheme.name(), "f32");
  const Tensor narrow(DType::f16, 32, 8192);
  const Tensor rounded(DType::f32, 32, 8192);
  convert(weights.codes, narrow.view());
  convert(narrow.view(), rounded.view());
  const Linear layer(Weights::dense(rounded.view()), DType::f32, device());
  EXPECT_FALSE(verify(layer, weights, 4).passed);
  weights.scheme = Scheme::parse("tf32");
  EXPECT_TRUE(passed(verify(layer, weights, 4)));
}

TEST_P(DenseLayer, PartialSumsMayPassTheRangeOfHalves) {
  const Tensor values(DType::f16, 16, 4096, [](auto, auto input) { return input < 2048 ? 1 : -1; });
  for (const std::int64_t tokens : {1, 40}) {
    const Tensor x(DType::f16, tokens, 4096, [](auto, auto) { return 1024; }, device());
    for (const Linear& layer : all_tactics(Weights::dense(values.view()), DType::f16, device())) {
      EXPECT_THAT(outputs_of(layer, x.view()), Each(0)) << layer.tactic(1).name();
    }
  }
}

TEST_P(DenseLayer, OperandsMayLieAnywhereAndNothingIsWrittenBesideY) {
  for (const LayerSpec& spec : dense_schemes(23, 200)) {
    const Weights weights = random_weights(spec).to(device());
    const std::vector<Linear> layers = all_tactics(weights, spec.activation_dtype, device());
    for (const std::int64_t first : {0, 1, 8}) {
      const Tensor wide_x(spec.activation_dtype, 9, 216, device());
      const Tensor wide_y(spec.activation_dtype, 9, 40, device());
      const Matrix x = wide_x.columns(first, 200);
      fill_random(x, 1, 5);
      const detail::OutputCheck check(weights, x, 1, every_output);
      for (const Linear& layer : layers) {
        poison(wide_y.buffer());
        run(layer, x, wide_y.columns(first, 23));
        ASSERT_TRUE(passed(check(wide_y.columns(first, 23)))) << layer.tactic(1).name();
        ASSERT_EQ(
            std::ranges::count_if(values_of(wide_y.view()), [](float value) { return !std::isnan(value); }),
            9 * 23);
      }
    }
  }
}

TEST_P(DenseLayer, PacksIntoADirtyBufferAndUnpacksWithoutLoss) {
  for (LayerSpec spec : dense_schemes(21, 301)) {
    spec.has_bias = spec.has_pre_scale = true;
    const Weights weights = random_weights(spec);
    const Buffer packed = poisoned_buffer(spec.packed_size(), device());
    pack(weights, spec.activation_dtype, packed.bytes(), device());
    const Linear layer(spec, packed.bytes(), device());
    EXPECT_TRUE(passed(verify(layer, weights, 3)));
    const Weights unpacked = layer.weights();
    EXPECT_EQ(LayerSpec::of(unpacked, spec.activation_dtype), spec);
    for (const auto part : {&Weights::codes, &Weights::pre_scale, &Weights::bias})
      EXPECT_EQ(values_of(unpacked.*part), values_of(weights.*part));
  }
}

TEST(DenseErrors, NameTheCause) {
  const Tensor values = Tensor::random(DType::f16, 4, 8, {});
  const Tensor bias = Tensor::random(DType::f32, 1, 4, {});
  const auto refused = [](const std::string& cause) { return refuses(ErrorCode::invalid_argument, cause); };
  EXPECT_THAT([&] { Weights::dense(Tensor(DType::int8, 4, 8).view()); }, refused("must be f32, f16 or bf16"));
  EXPECT_THAT([&] { Weights::dense(values.view(), bias.view()); },
              refused("Weights::bias is f32 but must be f16"));
  EXPECT_THAT([&] { Linear(Weights::dense(values.view()), DType::bf16, {}); },
              refused("must be f16, as the dense"));
  EXPECT_THAT([&] { quantize(values.view(), Scheme::parse("f16"), QuantizeMethod::absmax); },
              refused("cannot quantize to f16"));
  Weights scaled = Weights::dense(values.view());
  scaled.scales = bias.view().transposed();
  EXPECT_THAT([&] { Linear(scaled, DType::f16, {}); }, refused("the scheme is dense"));
}

}  // namespace
}  // namespace garfish::testing
