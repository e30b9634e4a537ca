#include "tuning/tactic_table.hpp"

#include <gtest/gtest.h>

#include <utility>

namespace garfish::detail {
namespace {

/// Costs a fixed time and a time for each token, and needs some bytes for each token.
class Modelled final : public Executor {
 public:
  Modelled(std::string name, double fixed_us, double token_us, std::size_t token_bytes)
      : name_(std::move(name)), fixed_us_(fixed_us), token_us_(token_us), token_bytes_(token_bytes) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] double estimated_us(std::int64_t tokens) const override {
    return fixed_us_ + token_us_ * static_cast<double>(tokens);
  }
  [[nodiscard]] std::size_t workspace_size(std::int64_t tokens) const override {
    return token_bytes_ * tokens;
  }
  void run(const Call& /*call*/) const override { ADD_FAILURE() << "a table runs nothing"; }

 private:
  std::string name_;
  double fixed_us_;
  double token_us_;
  std::size_t token_bytes_;
};

TacticTable few_and_many() {
  std::vector<std::unique_ptr<const Executor>> executors;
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
  EXPECT_EQ(table.workspace_size(3), 300U);
  EXPECT_EQ(table.workspace_size(100), 1600U);
  EXPECT_EQ(table.workspace_size(100000), 100000U);
}

}  // namespace
}  // namespace garfish::detail
