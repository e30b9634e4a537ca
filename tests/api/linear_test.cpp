// Every tactic gives the defined result, for every scheme and shape.

#include <numeric>
#include <random>
#include <tuple>

#include "core/float16.hpp"
#include "core/random.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

class LinearResult : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(LinearResult);

TEST_P(LinearResult, IsWithinTheBoundForEveryScheme) {
  for (LayerSpec spec : all_schemes(72, 1100, {16, 32, 64, 128, 256, Scheme::whole_row})) {
    spec.has_bias = true;
    expect_all_tactics_right(random_weights(spec), spec.activation_dtype, device(), {19}, 0.75F);
  }
}

TEST_P(LinearResult, IsWithinTheBoundForOddShapes) {
  for (const auto [inputs, outputs, group] : {std::array{10944, 2048, 64}, {2880, 2880, 32}, {160, 24, 32}}) {
    // The reference would take a CPU minutes for the whole of the large ones.
    const LayerSpec spec{{.group_size = group}, device().is_cuda() ? outputs : std::min(outputs, 40), inputs};
    expect_all_tactics_right(random_weights(spec), DType::bf16, device(), {1, 17, 257});
  }
}

/// These have a few more patches than an H100 has multiprocessors, so warpgroups sit out the last round.
TEST_P(LinearResult, IsWithinTheBoundWhenTheLastPatchesAreNarrow) {
  if (!device().is_cuda()) GTEST_SKIP() << "only GPU kernels work in rounds";
  for (const auto& [scheme, outputs, tokens] :
       {std::tuple{"w4a16", 4500, 500}, {"w4a16", 17500, 40}, {"w4a8", 4500, 500}}) {
    const LayerSpec spec{
        .scheme = Scheme::parse(scheme), .outputs = outputs, .inputs = 1100, .has_bias = true};
    expect_all_tactics_right(random_weights(spec), DType::bf16, device(), {tokens});
  }
}

/// Hopper's kernels copy a stage of activations at once where the tokens fill their tiles, and rows are whole
/// boxes of 128 bytes. These rows end inside a stage, and the shorter ones inside a tile.
TEST_P(LinearResult, IsWithinTheBoundWhenAStageIsOneCopy) {
  for (const auto& [scheme, inputs] :
       {std::pair{"w4a16", 4416}, {"bf16", 1088}, {"w4a8", 1152}, {"fp8", 1152}}) {
    const Weights weights = random_weights({Scheme::parse(scheme), 40, inputs});
    expect_all_tactics_right(weights, DType::bf16, device(), {3, 16, 192});
  }
}

TEST_P(LinearResult, IsWithinTheBoundForRandomProblems) {
  std::mt19937 random(2026);
  const auto up_to = [&](int most) { return static_cast<int>(random() % most) + 1; };
  const std::vector<LayerSpec> schemes = all_schemes(1, 1, {16, 32, 64, 128, 256, Scheme::whole_row});
  for (int round = 0; round < 40; ++round) {
    LayerSpec spec = schemes[random() % schemes.size()];
    spec.outputs = up_to(1 << up_to(9));
    spec.inputs = up_to(1 << up_to(11));
    spec.scale_dtype = static_cast<DType>(random() % 3);
    spec.has_bias = random() % 2 == 0;
    spec.has_pre_scale = random() % 2 == 0;
    spec.pre_scale_dtype = random() % 4 == 0 ? DType::f32 : spec.activation_dtype;
    expect_all_tactics_right(random_weights(spec, round), spec.activation_dtype, device(),
                             {up_to(1 << up_to(8))}, -1.5F);
  }
}

/// With small integers and scales that are powers of two, nothing is rounded but the output. So any one wrong
/// weight shows, which the bound cannot promise.
TEST_P(LinearResult, IsExactWhereTheArithmeticIs) {
  constexpr std::int64_t tokens = 9;
  for (const LayerSpec& spec : all_schemes(40, 1030, {32, 128})) {
    const DType dtype = spec.activation_dtype;
    const std::int64_t groups = spec.scheme.group_count(spec.inputs);
    const ValueAt power_of_two = [](auto row, auto group) {
      return std::ldexp(1.0F, -static_cast<int>((row + group) % 3));
    };
    Weights weights = random_weights(spec);
    set_part(weights, &Weights::scales, {dtype, spec.outputs, groups, power_of_two});
    if (spec.scheme.zero_kind == ZeroKind::offset) weights.zeros = weights.scales;
    const Tensor dense(DType::f32, spec.outputs, spec.inputs);
    dequantize(weights, dense.view());
    const Tensor x(
        dtype, tokens, spec.inputs,
        [](auto row, auto column) { return static_cast<float>(detail::random_bits(row, column) % 3) - 1; },
        device());

    const std::vector<float> w = values_of(dense.view());
    const std::vector<float> a = values_of(x.view());
    std::vector<float> expected;
    for (auto token = a.begin(); token != a.end(); token += spec.inputs) {
      for (auto channel = w.begin(); channel != w.end(); channel += spec.inputs) {
        expected.push_back(
            detail::round_to(dtype, std::inner_product(token, token + spec.inputs, channel, 0.0F)));
      }
    }
    for (const Linear& layer : all_tactics(weights, dtype, device())) {
      ASSERT_EQ(outputs_of(layer, x.view()), expected)
          << spec.description() << ", " << layer.tactic(1).name();
    }
  }
}

TEST_P(LinearResult, PartialSumsMayPassTheRangeOfHalves) {
  const Weights weights =
      weights_of({}, 16, 4096, [](auto, auto input) { return input < 2048 ? 1 : -1; }, constant(1));
  expect_every_output(weights, Tensor(DType::f16, 3, 4096, constant(64), device()), 0);
}

TEST_P(LinearResult, ScalesMayBeNegative) {
  const Weights weights =
      weights_of({}, 16, 256, constant(1), [](auto, auto group) { return group == 0 ? 0.5F : -0.25F; });
  for (const DType dtype : {DType::f16, DType::bf16}) {
    expect_every_output(weights, Tensor(dtype, 3, 256, constant(1), device()), 32);
  }
}

TEST_P(LinearResult, WeightsMayPassTheRangeOfHalves) {
  const Tensor x(DType::f16, 2, 128, constant(1), device());
  for (const float scale : {0x1p-40F, 0x1p-20F, 0x1p15F, 0x1p40F}) {
    expect_every_output(weights_of({}, 16, 128, constant(-7), constant(scale)), x, -7 * 128, 1 / scale);
  }
  Weights largest_half = weights_of({.weight_type = WeightType::int8}, 16, 128, constant(-128), constant(0));
  set_part(largest_half, &Weights::scales, {DType::f16, 16, 1, constant(65504)});
  expect_every_output(largest_half, x, -65504, 0x1p-14F);
}

TEST_P(LinearResult, ScalesMayRoundUpToAPowerOfTwo) {
  for (const WeightType type : {WeightType::int4, WeightType::int8}) {
    const Weights weights = weights_of({.weight_type = type}, 16, 128, constant(3), constant(2 - 0x1p-14F));
    for (const DType dtype : {DType::f16, DType::bf16}) {
      expect_every_output(weights, Tensor(dtype, 2, 128, constant(1), device()), 768);
    }
  }
}

TEST_P(LinearResult, IsWithinTheBoundForEveryTypeOfScales) {
  for (LayerSpec spec : all_schemes(2048, 128, {128})) {
    for (const DType scale_dtype : {DType::f32, DType::f16, DType::bf16}) {
      spec.scale_dtype = scale_dtype;
      const Weights weights = random_weights(spec);
      EXPECT_TRUE(passed(verify({weights, spec.activation_dtype, device()}, weights, 2)))
          << spec.description();
    }
  }
}

TEST_P(LinearResult, ZeroWeightsGiveTheBiasWhateverAlphaIs) {
  Weights weights = weights_of({}, 16, 256, constant(0), constant(0));
  set_part(weights, &Weights::bias, {DType::f32, 1, 16, constant(2.5F)});
  for (const DType dtype : {DType::f16, DType::bf16}) {
    expect_every_output(weights, Tensor::random(dtype, 2, 256, device()), 2.5F, 3);
  }
}

TEST_P(LinearResult, PreScaledActivationsAreRoundedFirst) {
  Weights weights = weights_of({}, 1, 2, [](auto, auto input) { return input == 0 ? 1 : -1; }, constant(1));
  set_part(weights, &Weights::pre_scale,
           {DType::f32, 1, 2, [](auto, auto input) { return input == 0 ? 1.001F : 1.0F; }});
  expect_every_output(weights, Tensor(DType::bf16, 1, 2, constant(1), device()), 0);
}

}  // namespace
}  // namespace garfish::testing
