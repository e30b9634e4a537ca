// What a layer of experts does with its buffers and options, and what it refuses.

#include "experts/mixtures.hpp"
#include "garfish/shard.hpp"
#include "garfish/tuning.hpp"
#include "support/allocations.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

class ExpertsLayer : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    layer_.emplace(weights, DType::bf16, device());
    call_.emplace(spec, random_ids(21, 2, 4), device());
  }

  [[nodiscard]] const Experts& layer() const { return layer_.value(); }  // NOLINT(*-optional-access)
  [[nodiscard]] RoutedCall& call() { return call_.value(); }             // NOLINT(*-optional-access)

  const ExpertsSpec spec =
      experts_like({.scheme = {}, .has_bias = true}, {.experts = 4, .top_k = 2}, 136, 72);
  const ExpertWeights weights = held_experts(spec);

 private:
  std::optional<Experts> layer_;
  std::optional<RoutedCall> call_;
};
GARFISH_ON_EACH_DEVICE(ExpertsLayer);

auto is_invalid(const std::string& cause) {
  return refuses(ErrorCode::invalid_argument, cause);
}

TEST_P(ExpertsLayer, RunsFromTheCallersBufferPackedInAnyOrder) {
  const Buffer packed = poisoned_buffer(spec.packed_size(), device());
  ASSERT_EQ(packed.size(), 4 * spec.expert_size());
  const Experts over_buffer(spec, packed.bytes(), device());
  for (const int index : {2, 0, 3, 1}) pack(layer().expert(index), spec, index, packed.bytes(), device());
  EXPECT_TRUE(are_identical(call().outputs(over_buffer), call().outputs(layer())));

  // Some neighbouring experts are a layer too.
  const ExpertWeights last_two = shard(weights, ExpertAxis::experts, 1, 2);
  const Experts part(ExpertsSpec::of(last_two, DType::bf16), packed.bytes().subspan(2 * spec.expert_size()),
                     device());
  EXPECT_TRUE(are_identical(call().outputs(part), call().outputs(Experts(last_two, DType::bf16, device()))));
}

TEST_P(ExpertsLayer, AddsAResidualAndNormalizes) {
  const Tensor plain(DType::bf16, 21, 136, device());
  call().run(layer(), plain.view());
  const Tensor y = Tensor::random(DType::bf16, 21, 136, device(), 5);
  const std::vector<float> expected = sums_of(plain.view(), y.view());
  const Tensor weight = Tensor::random(DType::bf16, 1, 136, device(), 6);
  const Tensor normed(DType::bf16, 21, 136, device());
  call().run(layer(), y.view(),
             {.residual = y.view(), .next_norm = {weight.view()}, .normed = normed.view()});
  EXPECT_TRUE(are_identical(values_of(y.view()), expected));
  EXPECT_TRUE(is_norm_of(normed.view(), y.view(), {weight.view()}));
}

TEST_P(ExpertsLayer, WritesF32OrOverX) {
  const std::vector<float> expected = call().outputs(layer());
  const Tensor wide(DType::f32, 21, 136, device());
  call().run(layer(), wide.view());
  EXPECT_NE(values_of(wide.view()), expected);
  const Tensor narrowed(DType::bf16, 21, 136, device());
  convert(wide.view(), narrowed.view());
  EXPECT_TRUE(are_identical(values_of(narrowed.view()), expected));

  call().run(layer(), call().x.view());
  EXPECT_TRUE(are_identical(values_of(call().x.view()), expected));
}

TEST_P(ExpertsLayer, AllocatesNothingInACall) {
  const Tensor y(DType::bf16, 21, 136, device());
  const Buffer workspace(layer().workspace_size(21), device());
  const std::int64_t before = allocation_count();
  layer().forward(call().x.view(), call().routing(), y.view(), workspace.bytes());
  EXPECT_EQ(allocation_count(), before);
  synchronize(device());
}

TEST_P(ExpertsLayer, NeedsLittleMoreWorkspaceThanTheRoutesRows) {
  const Experts large(experts_like({}, {.experts = 128, .top_k = 8}, 2048, 768), device());
  const double rows_bytes = 4096.0 * 8 * (2048 + 768) * 2;
  EXPECT_LE(static_cast<double>(large.workspace_size(4096)), 1.01 * rows_bytes);
  EXPECT_EQ(large.workspace_size(0), 0);
  EXPECT_EQ(large.tactics(1 << 30).front(), large.tactic(1 << 30));
  for (std::int64_t tokens = 1; tokens < 300; ++tokens)
    ASSERT_LE(large.with_tactic(large.tactic(tokens)).workspace_size(tokens), large.workspace_size(300));
}

TEST_P(ExpertsLayer, NamesAnExpertThatIsNotLikeTheOthers) {
  const auto with_third = [&](const Expert& odd) {
    return Experts(ExpertWeights::of({weights.expert(0), weights.expert(1), odd}, spec.mixture), DType::bf16,
                   device());
  };
  Expert odd = weights.expert(2);
  odd.down.bias = {};
  EXPECT_THAT([&] { return with_third(odd); }, is_invalid("the down projection of expert 2: it is w4a16"));
  odd = weights.expert(2);
  odd.up.gate = Gate{.limit = 7};
  EXPECT_THAT([&] { return with_third(odd); },
              is_invalid("the up projection of expert 2: its gate has another"));
}

TEST_P(ExpertsLayer, RefusesABadSpec) {
  const auto expect_refusal = [&](const std::function<void(ExpertsSpec&)>& spoil, const std::string& cause) {
    ExpertsSpec bad = spec;
    spoil(bad);
    EXPECT_THAT([&] { return Experts(bad, device()); }, is_invalid(cause));
  };
  expect_refusal([](ExpertsSpec& bad) { bad.mixture.experts = 1025; }, "from 1 to 1024");
  expect_refusal([](ExpertsSpec& bad) { bad.mixture.top_k = 17; }, "top_k is 17");
  expect_refusal([](ExpertsSpec& bad) { bad.mixture.all_experts = 3; }, "all_experts is 3");
  expect_refusal([](ExpertsSpec& bad) { bad.mixture.activation = Activation::relu; }, "have a gate");
  expect_refusal([](ExpertsSpec& bad) { bad.down.inputs = 144; }, "takes 136 inputs to 72, but its down");
  expect_refusal([](ExpertsSpec& bad) { bad.down.activation_dtype = DType::f16; }, "down projection for f16");
  EXPECT_THAT([&] { return layer().expert(4); }, is_invalid("no expert 4"));
  EXPECT_THAT([&] { return shard(weights, ExpertAxis::experts, 0, 5); },
              is_invalid("4 experts among 5 ranks"));
  EXPECT_THAT([&] { return call().outputs(Experts(spec, device())); }, is_invalid("has no weights"));
}

TEST_P(ExpertsLayer, RefusesBadOperandsAndWritesNothing) {
  const Tensor y(DType::bf16, 21, 136, device());
  const Buffer workspace(layer().workspace_size(21), device());
  const Routing routing = call().routing();
  const auto expect_refusal = [&](const Routing& given, std::span<std::byte> room, const std::string& cause) {
    EXPECT_THAT([&] { layer().forward(call().x.view(), given, y.view(), room); }, is_invalid(cause));
  };
  expect_refusal({routing.ids.column_range(0, 1), routing.weights}, workspace.bytes(), "Routing::ids");
  expect_refusal({routing.weights, routing.weights}, workspace.bytes(), "must be int32 or int64");
  expect_refusal({routing.ids, routing.ids}, workspace.bytes(), "Routing::weights");
  expect_refusal({routing.ids, y.columns(0, 2)}, workspace.bytes(), "y and the routes' weights overlap");
  expect_refusal(routing, workspace.bytes().first(100), "ask workspace_size()");
  expect_refusal({ConstMatrix(workspace.data(), DType::int32, {21, 2}, device()), routing.weights},
                 workspace.bytes(), "the workspace overlaps the ids");
  EXPECT_THAT(values_of(y.view()), ::testing::Each(::testing::IsNan()));
  EXPECT_THAT([&] { return layer().workspace_size(1 << 30); }, is_invalid("routes"));
}

TEST_P(ExpertsLayer, FailsVerificationAgainstOtherWeights) {
  EXPECT_TRUE(passed(verify(layer(), weights, 21)));
  EXPECT_TRUE(passed(verify(layer(), weights, 0)));
  for (const auto projection : {&Expert::up, &Expert::down}) {
    std::vector<Expert> swapped{weights.expert(0), weights.expert(1), weights.expert(2), weights.expert(3)};
    std::swap(swapped[2].*projection, swapped[3].*projection);
    EXPECT_FALSE(verify(layer(), ExpertWeights::of(swapped, spec.mixture), 21).passed);
  }
}

TEST_P(ExpertsLayer, TakesTheTacticThatTuningFound) {
  const LinearOptions options{.cache = TuningCache::in_memory()};
  const TuningReport report = tune(spec, device(), options, {.budget_seconds = 0.1, .tokens = {4}});
  ASSERT_EQ(report.ranges.size(), 1);
  for (const Candidate& candidate : report.ranges[0].candidates) EXPECT_EQ(candidate.failure, "");
  const Experts tuned(spec, device(), options);
  EXPECT_TRUE(tuned.is_tuned(4));
  EXPECT_FALSE(tuned.is_tuned(400));
  EXPECT_EQ(tuned.tactic(4).name(), report.ranges[0].tactic);
}

}  // namespace
}  // namespace garfish::testing
