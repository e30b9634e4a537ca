// What follows a product: gates, activations, residuals, and outputs in f32.

#include <gmock/gmock.h>

#include <cmath>

#include "diagnostics/output_check.hpp"
#include "garfish/shard.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using ::testing::Each;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::IsNan;
using ::testing::Pointwise;
using ::testing::ThrowsMessage;

constexpr Gate clamped{.limit = 7, .slope = 1.702F, .up_offset = 1};

class Finishes : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(Finishes);

/// One layer for each way in which weights are packed, and for each way in which cuBLASLt scales them.
std::vector<LayerSpec> kinds_of_layer(std::int64_t outputs, std::int64_t inputs) {
  const Scheme blocks{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128};
  std::vector<LayerSpec> specs{{{WeightType::int4, 64, ZeroKind::point}, outputs, inputs},
                               {Scheme::parse("w4a8"), outputs, inputs, DType::f16, DType::f16},
                               {Scheme::parse("nvfp4a16"), outputs, inputs, DType::bf16, DType::e4m3},
                               {Scheme::parse("fp8"), outputs, inputs, DType::f16, DType::f32},
                               {blocks, outputs, inputs, DType::bf16, DType::f32},
                               {Scheme::parse("bf16"), outputs, inputs},
                               {Scheme::parse("f32"), outputs, inputs, DType::f32, DType::f32}};
  for (LayerSpec& spec : specs) spec.has_bias = true;
  return specs;
}

/// The outputs in f32 of a layer whose outputs, before any activation, are `values`.
std::vector<float> finished(Device device, const std::vector<float>& values, const std::optional<Gate>& gate,
                            Activation activation = Activation::none) {
  const auto count = std::ssize(values);
  Weights weights = weights_of({}, count, 1, constant(0), constant(1));
  set_part(weights, &Weights::bias,
           {DType::f32, 1, count, [&](auto, auto output) { return values[output]; }});
  weights.gate = gate;
  const Linear layer(weights, DType::bf16, device);
  const Tensor y(DType::f32, 1, layer.spec().y_columns(), device);
  run(layer, Tensor(DType::bf16, 1, 1, constant(1), device).view(), y.view(), {.activation = activation});
  return values_of(y.view());
}

TEST_P(Finishes, ActivationsHaveTheirTabulatedValues) {
  const auto expect_values = [](Activation activation, const std::vector<float>& expected) {
    EXPECT_THAT(finished(device(), {-100, -2, 0, 1, 3, 100}, {}, activation),
                Pointwise(FloatNear(2e-6F), expected));
  };
  expect_values(Activation::silu, {0, -0.2384058F, 0, 0.7310586F, 2.8577224F, 100});
  expect_values(Activation::gelu, {0, -0.0455003F, 0, 0.8413447F, 2.9959503F, 100});
  expect_values(Activation::gelu_tanh, {0, -0.0454023F, 0, 0.8411920F, 2.9963626F, 100});
  expect_values(Activation::relu, {0, 0, 0, 1, 3, 100});
  expect_values(Activation::relu2, {0, 0, 0, 1, 9, 10000});
}

TEST_P(Finishes, TheGateIsClampedFromAboveAndUpFromBothSides) {
  EXPECT_THAT(finished(device(), {20, -8, 1, /* up */ -20, 20, 2}, clamped),
              Pointwise(FloatNear(2e-5F), {-41.999719F, -0.0000781F, 2.5373873F}));
}

TEST_P(Finishes, NanPassesThroughEveryActivationAndClamp) {
  EXPECT_THAT(finished(device(), {NAN, 1, /* up */ 1, NAN}, clamped), Each(IsNan()));
  for (const Activation activation :
       {Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::relu, Activation::relu2})
    EXPECT_THAT(finished(device(), {NAN}, {}, activation), Each(IsNan()));
}

/// Neither half is whole tiles, nor whole blocks of scales.
TEST_P(Finishes, EveryTacticAppliesAGate) {
  for (LayerSpec spec : kinds_of_layer(2 * 136, 264)) {
    spec.gate = clamped;
    expect_all_tactics_right(random_weights(spec), spec.activation_dtype, device(),
                             {device().is_cuda() ? 261 : 13});
  }
}

TEST_P(Finishes, EveryTacticLeavesAGateOutAndGivesF32) {
  for (LayerSpec spec : kinds_of_layer(2 * 24, 264)) {
    spec.gate = Gate{};
    const Weights weights = random_weights(spec).to(device());
    Weights plain = weights;
    plain.gate.reset();
    const Tensor x = Tensor::random(spec.activation_dtype, 21, spec.inputs, device());
    const Tensor y(DType::f32, 21, spec.outputs, device());
    const detail::OutputCheck check(plain, x.view(), {}, spec.activation_dtype, DType::f32, every_output);
    for (const Linear& layer : all_tactics(weights, spec.activation_dtype, device())) {
      poison(y.buffer());
      run(layer, x.view(), y.view(), {.ungated = true});
      ASSERT_TRUE(passed(check(y.view()))) << spec.description() << ", " << layer.tactic(1).name();
    }
  }
}

TEST_P(Finishes, OutputsInF32KeepBitsThatBf16Lacks) {
  const Tensor ones(DType::bf16, 5, 1001, constant(1), device());
  const Tensor y(DType::f32, 5, 5, device());
  for (const Weights& weights :
       {weights_of({}, 5, 1001, constant(1), constant(1)), Weights::dense(ones.view())}) {
    for (const Linear& layer : all_tactics(weights, DType::bf16, device())) {
      poison(y.buffer());
      run(layer, ones.view(), y.view());
      ASSERT_THAT(values_of(y.view()), Each(1001)) << layer.tactic(1).name();
    }
  }
}

TEST_P(Finishes, AResidualInYGivesTheBitsOfASeparateAddition) {
  const std::int64_t tokens = device().is_cuda() ? 261 : 13;
  for (const LayerSpec& spec :
       {LayerSpec{{}, 48, 264}, LayerSpec{Scheme::parse("f16"), 47, 264, DType::f16}}) {
    const Tensor x = Tensor::random(spec.activation_dtype, tokens, spec.inputs, device());
    const Tensor alone(spec.activation_dtype, tokens, spec.outputs, device());
    const Tensor y(spec.activation_dtype, tokens, spec.outputs, device());
    for (const Linear& layer : all_tactics(random_weights(spec), spec.activation_dtype, device())) {
      run(layer, x.view(), alone.view());
      fill_random(y.view(), 1, 5);
      const std::vector<float> expected = sums_of(alone.view(), y.view());
      run(layer, x.view(), y.view(), {.residual = y.view()});
      ASSERT_TRUE(are_identical(values_of(y.view()), expected)) << layer.tactic(1).name();
    }
  }
}

std::vector<float> dense_values(const Weights& weights) {
  const Tensor dense(DType::f32, weights.outputs(), weights.inputs(), weights.device());
  dequantize(weights, dense.view());
  return values_of(dense.view());
}

TEST_P(Finishes, AGatedLayerGivesBackItsWeights) {
  for (LayerSpec spec : kinds_of_layer(2 * 131, 264)) {
    spec.gate = clamped;
    const Weights weights = random_weights(spec);
    const Weights unpacked = Linear(weights, spec.activation_dtype, device()).weights();
    EXPECT_EQ(unpacked.gate, clamped);
    EXPECT_EQ(dense_values(unpacked), dense_values(weights)) << spec.description();
    EXPECT_EQ(values_of(unpacked.bias), values_of(weights.bias)) << spec.description();
  }
}

TEST(GatedWeights, AreSlicedByTheColumnsOfY) {
  const Weights gate = random_weights({{}, 40, 128}, 1);
  const Weights up = random_weights({{}, 40, 128}, 2);
  const Weights part = shard(gated(gate, up, clamped), Axis::outputs, 1, 4);
  EXPECT_EQ(part.gate, clamped);
  EXPECT_EQ(
      dense_values(part),
      dense_values(fuse(std::array{slice(gate, Axis::outputs, 10, 20), slice(up, Axis::outputs, 10, 20)})));
}

TEST(GatedWeights, RefuseWhatWouldChangeTheirMeaning) {
  const Weights half = random_weights({{}, 40, 128});
  const Weights whole = gated(half, half);
  const auto refuses = [](const auto& attempt, const char* words) {
    EXPECT_THAT(attempt, ThrowsMessage<Error>(HasSubstr(words)));
  };
  refuses([&] { shard(whole, Axis::inputs, 0, 2); }, "cannot cut a gated layer along its inputs");
  refuses([&] { fuse(std::array{half, whole}); }, "cannot fuse layer 1, since it is gated");
  refuses([&] { gated(half, random_weights({{}, 38, 128})); },
          "the gate has 40 outputs but the up projection has 38");
  refuses([&] { gated(half, half, {.limit = 0}); }, "limit must be positive");
  refuses([&] { gated(half, half, {.activation = Activation::gelu, .slope = 2}); },
          "only a gate with SiLU takes a slope");
  refuses([] { return LayerSpec{.scheme = {}, .outputs = 7, .inputs = 8, .gate = Gate{}}.packed_size(); },
          "7 outputs");
  EXPECT_TRUE(can_fuse(std::array{half, half}));
  EXPECT_FALSE(can_fuse(std::array{half, whole}));
  EXPECT_FALSE(can_fuse(std::array{half, random_weights({Scheme::parse("w8a16"), 40, 128})}));
}

TEST(FusedCalls, RefuseOperandsThatDoNotFitAndWriteNothing) {
  const Linear plain(random_weights({{}, 16, 16}), DType::bf16, Device::cpu());
  const Linear with_gate(random_weights({.scheme = {}, .outputs = 32, .inputs = 16, .gate = Gate{}}),
                         DType::bf16, Device::cpu());
  const Tensor x = Tensor::random(DType::bf16, 4, 16, Device::cpu());
  const Tensor rows(DType::bf16, 9, 16);
  const Matrix y = rows.view().row_range(0, 4);
  const Matrix other = rows.view().row_range(4, 4);
  const RmsNorm norm{x.view().row_range(0, 1)};
  const auto refuses = [&](const Linear& layer, const ForwardOptions& options, const char* words) {
    EXPECT_THAT([&] { run(layer, x.view(), y, options); }, ThrowsMessage<Error>(HasSubstr(words)));
    EXPECT_THAT(values_of(rows.view()), Each(IsNan())) << words;
  };
  refuses(with_gate, {.ungated = true}, "y is [4, 16] but must be [4, 32]");
  refuses(with_gate, {.activation = Activation::relu}, "the layer has a gate");
  refuses(plain, {.activation = Activation{9}}, "unknown activation 9");
  refuses(plain, {.ungated = true}, "the layer has no gate");
  refuses(plain, {.residual = rows.view()}, "residual is [9, 16] but must be [4, 16]");
  refuses(plain, {.residual = rows.view().row_range(1, 4)},
          "y and residual overlap, but are not the same view");
  refuses(plain, {.norm = {x.view()}}, "the weight of norm is [4, 16] but must be [1, 16]");
  refuses(plain, {.norm = {norm.weight, -1}}, "epsilon");
  refuses(plain, {.input_residual = other, .input_sum = other}, "need a norm");
  refuses(plain, {.norm = norm, .input_residual = other}, "input_sum is [0, 0] but must be [4, 16]");
  refuses(plain, {.norm = norm, .input_residual = other, .input_sum = y}, "y and input_sum overlap");
  refuses(plain, {.norm = norm, .input_residual = other, .input_sum = x.view()},
          "the weight of norm and input_sum overlap");
  refuses(plain, {.next_norm = norm}, "normed is [0, 0]");
  refuses(plain, {.next_norm = norm, .normed = y}, "y and normed overlap");
  refuses(plain, {.normed = other}, "the weight of next_norm is [0, 0]");
}

}  // namespace
}  // namespace garfish::testing
