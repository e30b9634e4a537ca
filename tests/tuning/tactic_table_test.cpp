#include "tuning/tactic_table.hpp"

#include <gtest/gtest.h>

#include <random>
#include <utility>

#include "tuning/invariance.hpp"
#include "tuning/modelled.hpp"
#include "tuning/ranges.hpp"

namespace garfish::detail {
namespace {

TacticTable few_and_many() {
  Executors executors;
  executors.push_back(std::make_unique<Modelled>("never", 1000, 10, 1000));
  executors.push_back(std::make_unique<Modelled>("many", 20, 0, 1));
  executors.push_back(std::make_unique<Modelled>("few", 0, 1, 100));
  return TacticTable(std::move(executors));
}

TEST(TacticTable, ChoosesTheCheapestForEachRange) {
  const TacticTable table = few_and_many();
  EXPECT_EQ(table.choice(1).name(), "few");
  EXPECT_EQ(table.choice(16).name(), "few");
  EXPECT_EQ(table.choice(17).name(), "many");
  EXPECT_EQ(table.choice(std::int64_t{1} << 30).name(), "many");
}

TEST(TacticTable, ChoosesAsIfItHadAskedEveryExecutor) {
  std::mt19937 random(7);
  for (int round = 0; round < 50; ++round) {
    Executors executors;
    for (int index = 0; index < 30; ++index) {
      const auto fixed_us = static_cast<double>(1 + random() % 1000);
      executors.push_back(
          std::make_unique<Modelled>("any", fixed_us, static_cast<double>(1 + random() % 100) / fixed_us));
    }
    const TacticTable table(std::move(executors));
    for (std::int64_t tokens = 1; tokens <= 16384; tokens = modelled_range_end(tokens + 1)) {
      const std::vector<const Executor*> ranked = table.ranked(tokens);
      ASSERT_LE(ranked[0]->estimated_us(tokens), ranked[1]->estimated_us(tokens)) << tokens << " tokens";
    }
  }
}

TEST(TacticTable, RanksTheChoiceFirstAndTheRestByCost) {
  const TacticTable table = few_and_many();
  const std::vector<const Executor*> ranked = table.ranked(17);
  ASSERT_EQ(ranked.size(), 3U);
  EXPECT_EQ(ranked[0]->name(), "many");
  EXPECT_EQ(ranked[1]->name(), "few");
  EXPECT_EQ(ranked[2]->name(), "never");
}

TEST(TacticTable, FindsByName) {
  const TacticTable table = few_and_many();
  EXPECT_EQ(table.find("few"), &table.choice(1));
  EXPECT_EQ(table.find("other"), nullptr);
}

TEST(TacticTable, WorkspaceCoversEverySmallerCall) {
  const TacticTable table = few_and_many();
  EXPECT_EQ(table.workspace_size(3, scratch_of), 300U);
  EXPECT_EQ(table.workspace_size(100, scratch_of), 1600U);
  EXPECT_EQ(table.workspace_size(100000, scratch_of), 100000U);
}

TEST(TacticTable, EachPreferenceHoldsExactlyForItsRange) {
  std::mt19937 random(5);
  for (int round = 0; round < 100; ++round) {
    TacticTable table = few_and_many();
    std::vector<const Executor*> expected(200);
    for (int tokens = 1; tokens < 200; ++tokens) expected[tokens] = &table.choice(tokens);
    for (int step = 0; step < 6; ++step) {
      const auto first = static_cast<int>(1 + random() % 100);
      const auto last = first + static_cast<int>(random() % 40);
      const Executor* adopted = table.adopt(std::make_unique<Modelled>("tuned", 1, 1, random() % 1000));
      table.prefer(first, last, *adopted);
      std::fill(expected.begin() + first, expected.begin() + last + 1, adopted);
    }
    std::size_t workspace = 0;
    for (int tokens = 1; tokens < 200; ++tokens) {
      workspace = std::max(workspace, expected[tokens]->scratch_size(tokens));
      ASSERT_EQ(&table.choice(tokens), expected[tokens]);
      ASSERT_EQ(table.workspace_size(tokens, scratch_of), workspace);
    }
  }
}

TEST(TokenRanges, TileEveryCountAndEndOnTheEdgesOfTiles) {
  for (std::int64_t tokens = 1; tokens <= max_tuned_tokens; ++tokens) {
    const std::int64_t end = tuned_range_end(tokens);
    ASSERT_GE(end, tokens);
    ASSERT_LE(end, std::max(tokens + 7, tokens * 3 / 2));
    ASSERT_EQ(tuned_range_end(end), end);
    ASSERT_EQ(modelled_range_end(end), end);
  }
  for (const std::int64_t edge : {1, 2, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 384, 8192})
    EXPECT_EQ(tuned_range_end(edge), edge);
}

TEST(SummationOrders, TheOneThatIsBestOverAllBatchSizesIsKept) {
  Executors executors;
  executors.push_back(std::make_unique<Modelled>("fastest, but in no fixed order", 0.1, 0));
  executors.push_back(std::make_unique<Modelled>("best for one token", 0, 1, 0, "a"));
  executors.push_back(std::make_unique<Modelled>("few", 1, 1, 0, "b"));
  executors.push_back(std::make_unique<Modelled>("many", 20, 0, 0, "b"));
  const Executors kept = keep_one_summation_order(std::move(executors));
  ASSERT_EQ(kept.size(), 2U);
  EXPECT_EQ(kept[0]->name(), "few");
  EXPECT_EQ(kept[1]->name(), "many");
}

}  // namespace
}  // namespace garfish::detail
