// The tactics that only a search finds.

#include <gmock/gmock.h>

#include <set>

#include "cuda/cublas/settings.hpp"
#include "devices/backends.hpp"
#include "diagnostics/trial.hpp"
#include "layer/pipeline.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using detail::gpu::describe_cublas_setting;
using detail::gpu::parse_cublas_setting;

const Device gpu = Device::cuda();

/// Takes the names of the first few entrants, as if each were slower than the one before.
class Roll final : public detail::Contest {
 public:
  explicit Roll(std::size_t most) : most_(most) {}

  [[nodiscard]] bool is_open() const override { return names.size() < most_ && ++polls_ < 100'000; }
  std::optional<double> enter(std::unique_ptr<const detail::Executor> executor) override {
    names.push_back(executor->name());
    return 100 + static_cast<double>(names.size());
  }

  std::vector<std::string> names;

 private:
  std::size_t most_;
  mutable int polls_ = 0;
};

class GpuSearch : public GpuTest {
 protected:
  static std::vector<std::string> search(const LayerSpec& spec, std::int64_t tokens,
                                         const LinearOptions& options = {}) {
    Roll roll(30);
    detail::backend_of(gpu).tactics().search(detail::PackedLayout(spec), options, tokens, roll);
    return roll.names;
  }

  static auto restore(const LayerSpec& spec, std::int64_t tokens, const std::string& name,
                      const LinearOptions& options = {}) {
    return detail::backend_of(gpu).tactics().restore(detail::PackedLayout(spec), options, tokens, name);
  }

  /// Each tactic that is found for one number of tokens comes back from its name, and is right for all of
  /// them.
  static void expect_found_tactics_right(const LayerSpec& spec, const std::vector<std::int64_t>& token_counts,
                                         const LinearOptions& options = {}) {
    const Weights weights = sample_weights(spec, gpu);
    const Buffer packed(spec.packed_size(), gpu);
    pack(weights, spec.activation_dtype, packed.bytes(), gpu);
    const detail::PackedLayout layout(spec);
    const detail::Jobs& jobs = detail::backend_of(gpu).jobs();
    jobs.prepare_row_passes(spec.activation_dtype);
    const Tensor one(DType::f32, 1, 1, constant(1), gpu);
    const std::vector<std::string> names = search(spec, token_counts.front(), options);
    ASSERT_FALSE(names.empty()) << spec.description();
    for (const std::int64_t tokens : token_counts) {
      const detail::Trial trial(weights, spec.activation_dtype, gpu, tokens);
      Buffer workspace;
      for (const std::string& name : names) {
        const auto executor = restore(spec, token_counts.front(), name, options);
        ASSERT_NE(executor, nullptr) << name;
        const detail::Pipeline pipeline(layout, jobs, *executor);
        if (workspace.size() == 0) workspace = poisoned_buffer(pipeline.workspace_size(tokens), gpu);
        trial.poison();
        pipeline.run(
            {.packed = packed.data(),
             .settled = true,
             .x = trial.x(),
             .y = trial.y(),
             .options = {.device_alpha = tokens == 3 ? static_cast<const float*>(one.view().data) : nullptr},
             .workspace = workspace.data(),
             .dependent_launch = true,
             .stream = nullptr});
        EXPECT_TRUE(passed(trial.judge())) << spec.description() << ", " << tokens << " rows, " << name;
      }
    }
  }
};

TEST_F(GpuSearch, AlgorithmsAreRightForOtherNumbersOfTokensToo) {
  for (LayerSpec spec : dense_schemes(264, 4096)) {
    expect_found_tactics_right(spec, {1, 3, 100});
    spec.has_bias = true;
    expect_found_tactics_right(spec, {64, 1, 49, 700});
  }
}

TEST_F(GpuSearch, Fp8AlgorithmsAreRightForEachKindOfScales) {
  for (LayerSpec spec : float_schemes(272, 1000)) {
    if (spec.scheme.weight_type != WeightType::fp8 || spec.scheme.input_rounding == InputRounding::none)
      continue;
    spec.has_bias = spec.activation_dtype == DType::f16;
    expect_found_tactics_right(spec, {64, 3, 49});
    spec.has_channel_scale = spec.scheme.group_size == Scheme::whole_row;
    expect_found_tactics_right(spec, {1, 300});
  }
}

TEST_F(GpuSearch, BlockScalesKeepToTheTileThatIsAlwaysRight) {
  const LayerSpec spec{
      {WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128}, 4096, 4096};
  for (const std::int64_t tokens : {4, 128, 256}) {
    const std::vector<std::string> names = search(spec, tokens);
    EXPECT_FALSE(names.empty()) << tokens;
    EXPECT_THAT(names, ::testing::Each(::testing::HasSubstr("tile 20,")));
  }
  const std::string sometimes_wrong =
      "cuBLASLt algorithm 66, tile 18, stages 36, cluster 2, inner 0, option 0, swizzle 0, split 1, "
      "reduction 0";
  EXPECT_EQ(restore(spec, 256, sometimes_wrong), nullptr);
}

TEST_F(GpuSearch, AlgorithmsCanDoWithoutAWorkspace) {
  expect_found_tactics_right({Scheme::parse("bf16"), 64, 8192}, {16, 9}, {.cublas_workspace_size = 0});
}

/// cuBLASLt refuses an unaligned workspace even if it has no bytes.
TEST_F(GpuSearch, AWorkspaceThatIsNotNeededMayLieAnywhere) {
  const Weights weights = sample_weights({Scheme::parse("f32"), 160, 512, DType::f32, DType::f32}, gpu);
  const Linear layer(weights, DType::f32, gpu, {.cublas_workspace_size = 0});
  const detail::Trial trial(weights, DType::f32, gpu, 16);
  const Buffer workspace(layer.workspace_size(16) + 1, gpu);
  trial.poison();
  layer.forward(trial.x(), trial.y(), workspace.bytes().subspan(1));
  EXPECT_TRUE(trial.judge().passed);
}

TEST_F(GpuSearch, DequantizingIsACandidateForManyTokens) {
  const LayerSpec spec{.scheme = {}, .outputs = 200, .inputs = 520, .has_bias = true};
  EXPECT_THAT(search(spec, 2048), ::testing::ElementsAre("dequantize + cuBLASLt"));
  expect_found_tactics_right(spec, {2048, 3});
}

TEST_F(GpuSearch, NoNameRestoresAnAlgorithmThatLosesBits) {
  const LayerSpec half{Scheme::parse("f16"), 64, 8192, DType::f16};
  int splits = 0;
  for (const std::string& name : search(half, 32)) {
    if (!name.ends_with("reduction 2")) continue;
    ++splits;
    for (const char scheme : {'1', '4'})
      EXPECT_EQ(restore(half, 32, name.substr(0, name.size() - 1) + scheme), nullptr);
  }
  EXPECT_GT(splits, 0);

  const std::vector<std::string> tf32_names = search({Scheme::parse("tf32"), 1024, 1024, DType::f32}, 1024);
  ASSERT_FALSE(tf32_names.empty());
  EXPECT_EQ(restore({Scheme::parse("f32"), 1024, 1024, DType::f32}, 1024, tf32_names.front()), nullptr);
}

/// 4104 inputs in 16 parts are 4 stages each, and 8 are left over.
TEST_F(GpuSearch, NoNameRestoresASplitThatSumsWrongly) {
  const auto with_split = [](int split) {
    return detail::concat(
        "cuBLASLt algorithm 66, tile 18, stages 35, cluster 2, inner 0, option 0, swizzle 0, split ", split,
        ", reduction 2");
  };
  const LayerSpec spec{Scheme::parse("bf16"), 264, 4104};
  EXPECT_EQ(restore(spec, 64, with_split(16)), nullptr);
  expect_found_tactics_right(spec, {64, 1, 17});
}

TEST(CublasSplits, AreRefusedJustWhereWholeStagesLeaveARemainder) {
  using detail::gpu::splits_wrongly;
  EXPECT_TRUE(splits_wrongly(66, 16, 4104));
  EXPECT_TRUE(splits_wrongly(66, -2, 4104));
  EXPECT_FALSE(splits_wrongly(21, 16, 4104));
  for (const int split : {-2, 0, 1, 3, 16}) EXPECT_FALSE(splits_wrongly(66, split, 4096)) << split;
}

/// cuBLASLt's heuristic is asked only about some of these, and about no stride of theirs.
TEST_F(GpuSearch, TheChoicesMadeWithALayerServeEveryCall) {
  for (const LayerSpec& spec : dense_schemes(72, 264)) {
    const Weights weights = random_weights(spec);
    const Linear layer(weights, spec.activation_dtype, gpu, {.portable = true});
    for (const std::int64_t tokens : {1, 3, 17, 129, 1025, 70'001})
      EXPECT_TRUE(passed(verify(layer, weights, tokens))) << spec.description() << ", " << tokens << " rows";
  }
}

TEST(CublasSettingWords, AreReadBackOnlyAsTheyAreWritten) {
  for (const std::string split : {"1, reduction 0", "12, reduction 2", "-2, reduction 0"}) {
    const std::string words =
        "cuBLASLt algorithm 66, tile 23, stages 35, cluster 3, inner 0, option 1, swizzle 0, split " + split;
    EXPECT_EQ(describe_cublas_setting(parse_cublas_setting(words).value_or(detail::Setting{0, {0}})), words);
    EXPECT_FALSE(parse_cublas_setting(words + " ").has_value());
    EXPECT_FALSE(parse_cublas_setting(words + "99999999999").has_value());
    EXPECT_FALSE(parse_cublas_setting(words.substr(0, 50)).has_value());
  }
  EXPECT_FALSE(parse_cublas_setting("").has_value());
}

}  // namespace
}  // namespace garfish::testing
