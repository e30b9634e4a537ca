// Every tactic of a layer of experts gives the defined result, for every scheme, formula and routing.

#include <algorithm>
#include <cmath>
#include <limits>

#include "experts/mixtures.hpp"
#include "garfish/shard.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

class ExpertsResult : public DeviceTest {
 protected:
  static void expect_exact(const ExpertWeights& weights, const RoutedCall& call) {
    const std::vector<float> exact = call.exact_outputs(weights);
    const Matrix& x = call.x.view();
    for (const Experts& layer : all_tactics(weights, x.dtype, device())) {
      ASSERT_TRUE(are_close(call.outputs(layer), exact, x.columns, tolerance_of(x.dtype)))
          << layer.spec().description() << ", " << x.rows << " rows, " << layer.tactic(1).name();
    }
  }
};
GARFISH_ON_EACH_DEVICE(ExpertsResult);

constexpr Mixture four_top_two{.experts = 4, .top_k = 2};
constexpr LayerSpec in_f16{.scheme = {}, .activation_dtype = DType::f16, .scale_dtype = DType::f16};

TEST_P(ExpertsResult, IsWithinTheBoundForEveryScheme) {
  const bool is_gpu = device().is_cuda();
  for (const auto& family : {all_schemes(1, 1, {32, 128}), float_schemes(1, 1), dense_schemes(1, 1)}) {
    for (LayerSpec model : family) {
      model.has_bias = true;
      expect_all_tactics_right(
          experts_like(model, {.experts = 2, .top_k = 2}, is_gpu ? 200 : 40, is_gpu ? 136 : 20), device(),
          {3, is_gpu ? 150 : 9});
    }
  }
}

TEST_P(ExpertsResult, HasEachExpertsOwnOrderPreScaleAndInputScale) {
  for (const char* name : {"w4a16", "w4a8", "nvfp4"}) {
    const Scheme scheme = Scheme::parse(name);
    const LayerSpec model{.scheme = scheme,
                          .inputs = 1,
                          .scale_dtype = scheme.scale_dtype(DType::f32),
                          .has_pre_scale = true,
                          .has_channel_scale = true,
                          .order_length = 21};
    expect_all_tactics_right(experts_like(model, four_top_two, 136, 72), device(), {1, 20});
  }
}

TEST_P(ExpertsResult, MayHaveAnotherSchemeForEachProjection) {
  for (const auto& [up, down] : {std::pair{"w4a16", "w8a16"}, {"fp8", "w4a16"}, {"bf16", "w4a8"}}) {
    ExpertsSpec spec = experts_like({Scheme::parse(up)}, four_top_two, 136, 72);
    spec.down.scheme = Scheme::parse(down);
    expect_all_tactics_right(spec, device(), {2, 40});
  }
}

TEST_P(ExpertsResult, FollowsEachFormula) {
  LayerSpec model = in_f16;
  model.has_bias = true;
  // The limits are low enough to matter for these weights.
  for (const Gate& gate : {Gate{}, Gate{Activation::gelu_tanh}, Gate{Activation::gelu},
                           Gate{.limit = 0.7F, .slope = 1.702F, .up_offset = 1}, Gate{.limit = 0.5F}}) {
    const ExpertsSpec spec = experts_like(model, four_top_two, 72, 41, gate);
    expect_exact(held_experts(spec), {spec, random_ids(19, 2, 4), device()});
  }
  const ExpertsSpec plain =
      experts_like(model, {.experts = 4, .top_k = 2, .activation = Activation::relu2}, 73, 41, std::nullopt);
  expect_exact(held_experts(plain), {plain, random_ids(19, 2, 4), device()});
}

TEST_P(ExpertsResult, WeighsTheInputOrTheOutputButNeverBoth) {
  const Tensor identity(DType::f32, 8, 8,
                        [](std::int64_t row, std::int64_t column) { return row == column ? 1 : 0; });
  const Weights layer = Weights::dense(identity.view());
  for (const auto& [on_input, expected] : {std::pair{true, 0.7311F}, {false, 1.7616F}}) {
    const ExpertWeights weights =
        ExpertWeights::of({{gated(layer, layer), layer}}, {.top_k = 1, .weights_on_input = on_input});
    const Experts experts(weights, DType::f32, device());
    RoutedCall call(experts.spec(), {{0}}, device());
    call.x = Tensor(DType::f32, 1, 8, constant(2), device());
    call.weights = Tensor(DType::f32, 1, 1, constant(0.5F), device());
    for (const float output : call.outputs(experts)) EXPECT_NEAR(output, expected, 1e-4);
  }
  const ExpertsSpec spec =
      experts_like(in_f16, {.experts = 4, .top_k = 2, .weights_on_input = true}, 136, 72);
  RoutedCall call(spec, random_ids(9, 2, 4), device());
  call.weights = Tensor(
      DType::f16, 9, 2, [](std::int64_t row, std::int64_t) { return 1 + 0.25F * static_cast<float>(row); },
      device());
  expect_exact(held_experts(spec), call);
}

TEST_P(ExpertsResult, CopesWithExpertsThatGetNoTokensOrAll) {
  const ExpertsSpec spec = experts_like(in_f16, {.experts = 4, .top_k = 1}, 128, 128);
  const ExpertWeights weights = held_experts(spec);
  Ids nine_and_one(10, {1});
  nine_and_one[4] = {3};
  for (const Ids& ids : {nine_and_one, Ids(10, {3}), Ids(70, {0}), Ids()})
    expect_exact(weights, {spec, ids, device()});
}

TEST_P(ExpertsResult, CountsARepeatedIdEachTime) {
  const ExpertsSpec spec = experts_like(in_f16, {.experts = 3, .top_k = 16}, 72, 24);
  for (const std::int64_t tokens : {1, 2, 5})
    expect_exact(held_experts(spec), {spec, random_ids(tokens, 16, 3), device()});
}

TEST_P(ExpertsResult, GetsNothingFromIdsThatTheLayerDoesNotHold) {
  const ExpertsSpec spec = experts_like(in_f16, four_top_two, 128, 128);
  const ExpertWeights second_half = shard(held_experts(spec), ExpertAxis::experts, 1, 2);
  constexpr std::int64_t far = std::int64_t{1} << 32;
  for (const DType dtype : {DType::int32, DType::int64}) {
    Ids ids{{2, -1}, {-1, -1}, {0, 3}, {4, std::numeric_limits<int>::max()}};
    if (dtype == DType::int64) ids.push_back({far + 2, 3 - far});
    for (const int copies : {1, 8}) {
      Ids repeated;
      for (int copy = 0; copy < copies; ++copy) repeated.insert(repeated.end(), ids.begin(), ids.end());
      RoutedCall call(spec, repeated, device());
      call.ids = tensor_of(repeated, 2, dtype, device());
      const auto weight_at = [&](std::int64_t row, std::int64_t choice) {
        return repeated[row][choice] == 2 || repeated[row][choice] == 3 ? 0.75F : std::nanf("");
      };
      call.weights = Tensor(DType::bf16, std::ssize(repeated), 2, weight_at, device());
      expect_exact(second_half, call);
    }
  }
  expect_exact(second_half, {spec, Ids(20, {0, 1}), device()});
}

TEST_P(ExpertsResult, HasRoomForTheMostExperts) {
  const ExpertsSpec spec =
      experts_like({Scheme::parse("bf16")}, {.experts = max_experts, .top_k = max_top_k}, 9, 5);
  const ExpertWeights weights = held_experts(spec);
  const Experts layer(weights, DType::bf16, device());
  for (const std::int64_t tokens : {2, 200}) {
    Ids ids = random_ids(tokens, max_top_k, max_experts);
    ids[1][0] = max_experts - 1;
    const RoutedCall call(spec, ids, device());
    EXPECT_TRUE(
        are_close(call.outputs(layer), call.exact_outputs(weights), 9 * tokens, tolerance_of(DType::bf16)));
  }
}

TEST_P(ExpertsResult, OfShardsAddsUpToTheWhole) {
  LayerSpec model = in_f16;
  model.has_bias = true;
  const ExpertsSpec spec = experts_like(model, four_top_two, 72, 1856);
  const ExpertWeights whole = held_experts(spec);
  Ids ids(33, {2, 1});
  ids[0] = {2, 0};
  ids[1] = {2, -1};
  const RoutedCall call(spec, ids, device());
  const std::vector<float> exact = call.exact_outputs(whole);
  for (const auto& [axis, ranks] : {std::pair{ExpertAxis::intermediate, 8}, {ExpertAxis::experts, 3}}) {
    std::vector<float> sums(exact.size());
    for (int rank = 0; rank < ranks; ++rank) {
      const Experts part(shard(whole, axis, rank, ranks), DType::f16, device());
      std::ranges::transform(sums, call.outputs(part), sums.begin(), std::plus());
    }
    EXPECT_TRUE(are_close(sums, exact, 72, tolerance_of(DType::f16))) << ranks << " ranks";
  }
}

/// The first rows of the outputs.
std::vector<float> head_of(std::vector<float> outputs, std::int64_t values) {
  outputs.resize(values);
  return outputs;
}

TEST_P(ExpertsResult, OfARowDependsOnNoOtherRow) {
  const ExpertsSpec spec = experts_like({}, {.experts = 16, .top_k = 2}, 520, 136);
  const std::vector<Experts> layers = all_tactics(held_experts(spec), DType::bf16, device());
  for (const std::int64_t tokens : {8, 40}) {
    Ids crowded(tokens, {5, 9});
    Ids spread = random_ids(tokens, 2, 16);
    spread[0] = crowded[0];
    const RoutedCall one(spec, crowded, device());
    const RoutedCall other(spec, spread, device());
    const Tensor nans(DType::bf16, tokens - 1, 520, device());
    convert(nans.view(), other.x.view().row_range(1, tokens - 1));
    for (const Experts& layer : layers) {
      ASSERT_TRUE(are_identical(head_of(one.outputs(layer), 520), head_of(other.outputs(layer), 520)))
          << layer.tactic(1).name();
    }
  }
}

TEST_P(ExpertsResult, OfARowIsTheSameInAnyBatchOnRequest) {
  for (const char* name : {"w4a16", "fp8", "bf16", "f32"}) {
    const Scheme scheme = Scheme::parse(name);
    const DType dtype = scheme.is_dense() ? scheme.dtype() : DType::bf16;
    const ExpertsSpec spec = experts_like({scheme, 1, 1, dtype}, four_top_two, 264, 72);
    const Experts layer(held_experts(spec), dtype, device(), {.batch_invariant = true});
    const std::vector<float> alone = RoutedCall(spec, random_ids(1, 2, 4), device()).outputs(layer);
    for (const std::int64_t tokens : {5, 40, device().is_cuda() ? 2000 : 100}) {
      const RoutedCall call(spec, random_ids(tokens, 2, 4), device());
      EXPECT_TRUE(are_identical(head_of(call.outputs(layer), 264), alone))
          << name << ", " << tokens << " rows";
    }
  }
}

}  // namespace
}  // namespace garfish::testing
