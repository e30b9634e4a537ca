// Tuning real layers. No test depends on which tactic is fastest.

#include "garfish/tuning.hpp"

#include <gmock/gmock.h>

#include <set>

#include "devices/backends.hpp"
#include "diagnostics/trial.hpp"
#include "layer/layer_plan.hpp"
#include "support/allocations.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/warnings.hpp"
#include "tuning/store.hpp"

namespace garfish::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Tuning : public DeviceTest {
 protected:
  /// Puts a tactic in the cache for 5 to 8 tokens.
  void plant(
      const std::string& tactic,
      const std::string& environment = detail::backend_of(device()).tactics().tuning_environment()) const {
    detail::TuningStore::of(options.cache)
        .record({detail::describe_problem(spec, options), environment}, {{8, {5, tactic, 1, 1}}});
  }

  /// Tuning takes what time it gets, so it gets little, as often as it takes on this machine.
  TuningReport tune_up_to(std::int64_t max_tokens) {
    for (;;) {
      TuningReport report = tune(spec, device(), options, {.max_tokens = max_tokens, .budget_seconds = 0.5});
      if (report.complete) return report;
    }
  }

  [[nodiscard]] Linear make_layer() const { return {weights, spec.activation_dtype, device(), options}; }

  LayerSpec spec{.scheme = {}, .outputs = 512, .inputs = 1024, .has_pre_scale = true, .has_bias = true};
  Weights weights = random_weights(spec);
  LinearOptions options{.cache = TuningCache::in_memory()};
  Warnings warnings;
};
GARFISH_ON_EACH_DEVICE(Tuning);

TEST_P(Tuning, LayersMadeAfterwardsUseTheWinnersAlsoThroughBytes) {
  const Linear before = make_layer();
  const TuningReport report = tune_up_to(9);
  ASSERT_EQ(report.ranges.back().last_tokens, 16);
  options.cache = TuningCache::from_bytes(options.cache.to_bytes());
  const Linear after = make_layer();
  for (const TunedRange& range : report.ranges) {
    EXPECT_FALSE(before.is_tuned(range.last_tokens));
    EXPECT_TRUE(after.is_tuned(range.last_tokens));
    EXPECT_EQ(after.tactic(range.first_tokens).name(), range.tactic);
    EXPECT_EQ(after.tactic(range.last_tokens).name(), range.tactic);
    EXPECT_TRUE(passed(verify(after, weights, range.last_tokens)));
  }
  EXPECT_FALSE(after.is_tuned(17));
  EXPECT_EQ(after.tactic(17), before.tactic(17));
  EXPECT_THAT(tune(spec, device(), options, {.max_tokens = 16}).ranges,
              Each(Field(&TunedRange::candidates, IsEmpty())));
  EXPECT_THAT(warnings.take(), IsEmpty());
}

TEST_P(Tuning, TheCacheOverrulesTheCostModelInItsRangeAlone) {
  const Linear untuned = make_layer();
  const Tactic worst = untuned.tactics(8).back();
  plant(worst.name());
  const Linear tuned = make_layer();
  for (std::int64_t tokens = 1; tokens <= 20; ++tokens)
    EXPECT_EQ(tuned.tactic(tokens), tokens >= 5 && tokens <= 8 ? worst : untuned.tactic(tokens));
  options.dependent_launch = false;
  EXPECT_EQ(make_layer().tactic(8), worst);

  const detail::Trial trial(weights, spec.activation_dtype, device(), 6);
  const Buffer workspace(tuned.workspace_size(9), device());
  const std::int64_t allocations = allocation_count();
  tuned.forward(trial.x(), trial.y(), workspace.bytes());
  EXPECT_EQ(allocation_count(), allocations);
  EXPECT_TRUE(passed(trial.judge()));
}

TEST_P(Tuning, ATacticThatDoesNotExistOrOtherHardwareCostsAWarning) {
  const Linear untuned = make_layer();
  plant(untuned.tactics(8).back().name(), "another GPU, cuBLASLt 1");
  EXPECT_EQ(make_layer().tactic(8), untuned.tactic(8));
  EXPECT_THAT(warnings.take(), ElementsAre(HasSubstr("ignoring tuning for 'another GPU, cuBLASLt 1'")));
  plant("warp\ndrive");
  EXPECT_EQ(make_layer().tactic(8), untuned.tactic(8));
  EXPECT_THAT(warnings.take(), ElementsAre(HasSubstr("ignoring the cached tactic 'warp\\x0adrive'")));
}

TEST_P(Tuning, ADenseLayerTunedOnAlignedOperandsTakesAnyOthers) {
  spec = {.scheme = Scheme::parse("f16"),
          .outputs = 256,
          .inputs = 512,
          .activation_dtype = DType::f16,
          .has_bias = true};
  weights = random_weights(spec).to(device());
  tune_up_to(16);
  const Linear layer = make_layer();
  for (const std::int64_t tokens : {1, 3, 16}) {
    for (const std::int64_t offset : {0, 1, 8}) {
      const Tensor x = Tensor::random(DType::f16, tokens, 512 + offset, device());
      const Tensor y(DType::f16, tokens, 256 + offset, device());
      run(layer, x.columns(offset, 512), y.columns(offset, 256));
      const detail::OutputCheck check(weights, x.columns(offset, 512), 1, every_output);
      EXPECT_TRUE(passed(check(y.columns(offset, 256)))) << layer.tactic(tokens).name();
    }
  }
}

TEST(TuningKeys, DifferWhereverTheChoiceCan) {
  std::vector<LayerSpec> specs = all_schemes(64, 128, {32, 128, Scheme::whole_row});
  for (const LayerSpec& dense : dense_schemes(64, 128)) specs.push_back(dense);
  specs.insert(specs.end(), {{{}, 128, 64},
                             {{}, 64, 256},
                             {{}, 64, 128, DType::bf16, DType::bf16, true, false},
                             {{}, 64, 128, DType::bf16, DType::bf16, false, true}});
  std::set<std::string> problems;
  for (const LayerSpec& spec : specs) {
    for (const LinearOptions& options :
         {LinearOptions{}, {.dependent_launch = false}, {.portable = true}, {.batch_invariant = true}})
      EXPECT_TRUE(problems.insert(detail::describe_problem(spec, options)).second) << spec.description();
  }
  for (const LayerSpec& spec : {dense_schemes(64, 128).front(), LayerSpec{Scheme::parse("fp8"), 64, 128}})
    EXPECT_NE(detail::describe_problem(spec, {.cublas_workspace_size = 0}),
              detail::describe_problem(spec, {}));
}

}  // namespace
}  // namespace garfish::testing
