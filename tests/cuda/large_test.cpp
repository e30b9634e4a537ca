// Problems that only a GPU has the time for.

#include "diagnostics/trial.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

const Device gpu = Device::cuda();

class GpuLarge : public GpuTest {};

TEST_F(GpuLarge, EveryTacticIsRightWithFullPatchesAndSeveralWaves) {
  for (const LayerSpec& spec : {LayerSpec{{}, 70000, 1024},
                                LayerSpec{{WeightType::int8, 32, ZeroKind::point}, 9000, 1024, DType::f16},
                                LayerSpec{Scheme::parse("f16"), 40000, 1024, DType::f16}}) {
    expect_all_tactics_right(random_weights(spec), spec.activation_dtype, gpu, {1, 16, 130});
  }
}

TEST_F(GpuLarge, EveryTacticIsRightAcrossBandsOfTokens) {
  const LayerSpec spec{.scheme = {}, .outputs = 4400, .inputs = 520, .has_bias = true};
  expect_all_tactics_right(random_weights(spec), DType::bf16, gpu, {2348});
}

/// Without a bias cuBLASLt stores y itself, and with one it leaves sums to finish.
TEST_F(GpuLarge, DequantizingIsRightAcrossBandsAndSlabs) {
  for (const bool has_bias : {false, true}) {
    const Weights weights =
        random_weights(
            {.scheme = {.zero_kind = ZeroKind::point}, .outputs = 6416, .inputs = 520, .has_bias = has_bias})
            .to(gpu);
    const Linear layer(weights, DType::bf16, gpu, {.portable = true});
    const std::vector<Tactic> tactics = layer.tactics(1);
    const auto tactic = std::ranges::find(tactics, "dequantize + cuBLASLt", &Tactic::name);
    ASSERT_NE(tactic, tactics.end());
    const Tensor x = Tensor::random(DType::bf16, 2348, 520, gpu);
    const Tensor y(DType::bf16, 2348, 6416, gpu);
    poison(y.buffer());
    run(layer.with_tactic(*tactic), x.view(), y.view(), {.alpha = 0.75F});
    EXPECT_TRUE(passed(detail::OutputCheck(weights, x.view(), 0.75F, every_output)(y.view()))) << has_bias;
  }
}

TEST_F(GpuLarge, OffsetsPass32Bits) {
  for (const char* name : {"w4a16", "w8a16", "w4a8", "fp8", "nvfp4a16", "mxfp4a16", "bf16"}) {
    const Scheme scheme = Scheme::parse(name);
    const Weights weights =
        sample_weights({scheme, 65536, 128, DType::bf16, scheme.scale_dtype(DType::bf16)}, gpu);
    const detail::Trial trial(weights, DType::bf16, gpu, 32776);
    const Linear usual(weights, DType::bf16, gpu);
    for (const Linear& layer :
         {usual, usual.with_tactic(usual.tactic(1)), Linear(weights, DType::bf16, gpu, {.portable = true})}) {
      trial.poison();
      run(layer, trial.x(), trial.y());
      EXPECT_TRUE(passed(trial.judge())) << name << ", " << layer.tactic(32776).name();
    }
  }
}

TEST_F(GpuLarge, AlignedInputNeedsNoWorkspaceForFewTokens) {
  const Weights weights = random_weights({{}, 64, 256});
  const Linear layer(weights, DType::bf16, gpu);
  const detail::Trial trial(weights, DType::bf16, gpu, 4);
  trial.poison();
  layer.forward(trial.x(), trial.y(), {});
  EXPECT_TRUE(passed(trial.judge()));
}

/// Small enough to run under compute-sanitizer's memcheck, though not its racecheck, with every edge ragged.
TEST_F(GpuLarge, EveryTacticForMemcheck) {
  for (const LayerSpec& spec :
       {LayerSpec{{}, 601, 1099, DType::bf16, DType::f32, true, true},
        LayerSpec{{WeightType::int4, 16, ZeroKind::point}, 40, 1096, DType::f16},
        LayerSpec{{WeightType::int8, 64, ZeroKind::offset}, 40, 1096, DType::f16},
        LayerSpec{{WeightType::int8, 32}, 33, 1096},
        LayerSpec{Scheme::parse("bf16"), 201, 1099, DType::bf16, DType::bf16, false, true}}) {
    expect_all_tactics_right(random_weights(spec), spec.activation_dtype, gpu, {19});
  }
}

}  // namespace
}  // namespace garfish::testing
