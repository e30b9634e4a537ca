// The cost model chooses well among times that were recorded on GPUs. This is host code, so it needs no GPU.

#include <gmock/gmock.h>

#include <map>
#include <numeric>

#include "cost_model/recording.hpp"

namespace garfish::testing {
namespace {

using detail::gpu::fitted_costs;
using detail::gpu::KernelTactic;

class RecordedTimes : public ::testing::TestWithParam<const char*> {
 protected:
  std::vector<costs::Problem> problems =
      costs::read_recording(std::filesystem::path(GARFISH_RECORDINGS) / GetParam());
};

TEST_P(RecordedTimes, AreCloseToTheLeastForTheModelsChoices) {
  std::map<std::string_view, std::vector<double>> ratios;
  for (const costs::Problem& problem : problems) {
    const double ratio = problem.choice(fitted_costs).us / problem.fastest().us;
    EXPECT_LT(ratio, 1.4) << problem.description();
    ratios[problem.layer->kind.name].push_back(ratio);
  }
  ASSERT_FALSE(ratios.empty());
  for (const auto& [name, values] : ratios)
    EXPECT_LT(std::reduce(values.begin(), values.end()) / static_cast<double>(values.size()), 1.05) << name;
}

/// Otherwise the test above would say little. After a change to the kernels, record the times again.
TEST_P(RecordedTimes, IncludeNearlyAllOfTheModelsChoices) {
  const auto untimed = std::ranges::count_if(
      problems, [](const costs::Problem& problem) { return problem.prefers_untimed(fitted_costs); });
  EXPECT_LT(untimed, std::ssize(problems) / 50);
}

INSTANTIATE_TEST_SUITE_P(Hopper, RecordedTimes, ::testing::Values("h100.json", "h200.json"));

/// These have less than half of Hopper's shared memory: an RTX 4090, and an RTX 5090.
TEST(SmallMultiprocessors, GetTheLoopThatSuitsTheTokens) {
  for (const int capability : {89, 120}) {
    const detail::gpu::GpuProperties gpu{.name = {},
                                         .capability = capability,
                                         .multiprocessors = 128,
                                         .shared_bytes_per_multiprocessor = 100 << 10,
                                         .shared_bytes_per_block = 99 << 10,
                                         .bytes_per_us = 1e6};
    const auto layer = costs::layer_on(gpu, {0, 128, 64, 40, 32}, costs::cases().front(), 14336, 4096);
    if (!layer) GTEST_SKIP() << "int4 kernels were not built";
    const auto choice = [&](std::int64_t tokens) {
      return std::ranges::min(layer->tactics, {},
                              [&](const KernelTactic& tactic) {
                                return detail::gpu::CostModel{layer->layout, gpu}.kernel_us(tactic, tokens);
                              })
          .family();
    };
    const std::string loader = capability < 90 ? "portable " : "";
    EXPECT_EQ(choice(1), loader + "decode ");
    EXPECT_EQ(choice(256), loader + "mma batch ");
  }
}

}  // namespace
}  // namespace garfish::testing
