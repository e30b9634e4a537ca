// The tuner, on an operation whose times and clock are made up.

#include "tuning/tuner.hpp"

#include <gmock/gmock.h>

#include <map>
#include <random>

#include "support/scratch.hpp"
#include "support/warnings.hpp"
#include "tuning/modelled.hpp"

namespace garfish::detail {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::Field;
using testing::refuses;

/// The cost model ranks "0" to "9" in that order, and "hopeless" far behind.
TacticTable ten_close_and_one_hopeless() {
  Executors executors;
  for (int rank = 0; rank < 10; ++rank)
    executors.push_back(std::make_unique<Modelled>(std::to_string(rank), 100 + rank, 0));
  executors.push_back(std::make_unique<Modelled>("hopeless", 1000, 0));
  return TacticTable(std::move(executors));
}

class Tuner : public ::testing::Test {
 protected:
  using Truth = std::function<double(const std::string& tactic, std::int64_t tokens)>;

  /// Each timing takes a millisecond.
  TuningReport tune(const Truth& truth, const TuneOptions& options) {
    const auto stopwatch = [&](std::int64_t tokens) {
      return [&, tokens](const Executor& executor) {
        seconds += 0.001;
        ++timings[executor.name()];
        return truth(executor.name(), tokens);
      };
    };
    const auto exists = [&](std::int64_t, const std::string& tactic) { return tactic != "gone"; };
    const Operation operation{
        table,     baseline, exists, [&] { ++preparations; }, search, stopwatch, [&] { return seconds; },
        scratch_of};
    return tune_operation(operation, key, store, options);
  }

  TunedRange tune_one_token(const Truth& truth) {
    return tune(truth, {.max_tokens = 1, .retune = true}).ranges.at(0);
  }

  static Truth fastest_is(const std::string& winner, double us = 80) {
    return [=](const std::string& tactic, std::int64_t) { return tactic == winner ? us : 100; };
  }

  TacticTable table = ten_close_and_one_hopeless();
  std::function<void(std::int64_t, Contest&)> search = [](std::int64_t, Contest&) {};
  const Executor* baseline = nullptr;
  int preparations = 0;
  TuningKey key{"problem", "environment"};
  TuningStore store;
  double seconds = 0;
  std::map<std::string, int> timings;
  testing::Warnings warnings;
};

TEST_F(Tuner, TunesOnlyTheRangesOfListedTokenCounts) {
  const TuningReport report = tune(fastest_is("1"), {.max_tokens = 1, .tokens = {512, 3, 4}});
  EXPECT_THAT(report.ranges, ::testing::ElementsAre(Field(&TunedRange::last_tokens, 4),
                                                    Field(&TunedRange::last_tokens, 512)));
  EXPECT_TRUE(report.complete);
}

TEST_F(Tuner, FindsTheFastestOfEachRangeWhateverTheTimesAre) {
  std::mt19937 random(7);
  for (int round = 0; round < 20; ++round) {
    std::map<std::int64_t, std::string> winners;
    const auto truth = [&](const std::string& tactic, std::int64_t tokens) {
      const std::string& winner = winners.try_emplace(tokens, std::to_string(random() % 10)).first->second;
      return (tactic == winner ? 90 : 96) + static_cast<double>(random() % 40) / 10;
    };
    const auto max_tokens = static_cast<std::int64_t>(1 + random() % 9000);
    const TuningReport report = tune(truth, {.max_tokens = max_tokens, .retune = true});
    ASSERT_TRUE(report.complete);
    std::int64_t previous = 0;
    for (const TunedRange& range : report.ranges) {
      ASSERT_EQ(range.tactic, winners.at(range.last_tokens));
      ASSERT_GT(range.first_tokens, previous);
      ASSERT_LE(range.first_tokens, range.last_tokens);
      ASSERT_LT(previous, max_tokens);
      previous = range.last_tokens;
    }
    ASSERT_GE(previous, max_tokens);
  }
  EXPECT_FALSE(timings.contains("hopeless"));
}

TEST_F(Tuner, OneLuckyTimeDoesNotWin) {
  const TunedRange range = tune_one_token([&](const std::string& tactic, std::int64_t) {
    if (tactic == "4") return timings[tactic] == 1 ? 88 : 99;
    return tactic == "7" ? 90 : 100;
  });
  EXPECT_EQ(range.tactic, "7");
  EXPECT_EQ(range.us, 90);
  EXPECT_EQ(range.untuned_us, 100);
  EXPECT_EQ(timings["2"], 1);
}

TEST_F(Tuner, TheCostModelsChoiceWinsATie) {
  EXPECT_EQ(tune_one_token(fastest_is("5", 99.5)).tactic, "0");
  EXPECT_EQ(tune_one_token(fastest_is("5", 98)).tactic, "5");
}

TEST_F(Tuner, ACandidateThatFailsIsSkippedAndReported) {
  for (const int first_failure : {1, 3}) {
    timings.clear();
    const TunedRange range = tune_one_token([&](const std::string& tactic, std::int64_t) {
      if (tactic == "0" || (tactic == "3" && timings[tactic] >= first_failure))
        fail(ErrorCode::internal, "it is wrong");
      return tactic == "3" ? 10 : 100 - std::stoi(tactic) * 2;
    });
    EXPECT_EQ(range.tactic, "9");
    EXPECT_EQ(range.untuned_us, std::nullopt);
    EXPECT_EQ(range.candidates.back().tactic, "3");
    EXPECT_EQ(range.candidates.back().failure, "it is wrong");
    EXPECT_THAT(warnings.take(), Contains("the tuner skips '3' at 1 rows: it is wrong"));
  }
}

TEST_F(Tuner, FailsIfEveryCandidateDoes) {
  const Truth broken = [](const std::string&, std::int64_t) -> double {
    fail(ErrorCode::device, "no power");
  };
  EXPECT_THAT([&] { tune_one_token(broken); },
              refuses(ErrorCode::device, "no tactic works for 1 rows: no power"));
  EXPECT_TRUE(store.entries().empty());
}

TEST_F(Tuner, AWinnerServesOnlyWhereItAlsoWins) {
  for (const auto& [wins_from, first_tokens] : {std::pair{1, 97}, {100, 113}, {120, 128}}) {
    const auto truth = [from = wins_from](const std::string& tactic, std::int64_t tokens) {
      return tactic == "1" && tokens >= from ? 80 : 100 + 5 * std::stoi(tactic);
    };
    const TunedRange range = tune(truth, {.max_tokens = 128, .retune = true}).ranges.back();
    EXPECT_EQ(range.tactic, "1");
    EXPECT_EQ(range.first_tokens, first_tokens);
  }
}

TEST_F(Tuner, AnEndlessSearchEndsWithinTheBudgetAndMayWin) {
  search = [](std::int64_t, Contest& contest) {
    for (int index = 0; contest.is_open(); ++index)
      contest.enter(std::make_unique<Modelled>(concat("found ", index), 1, 0));
  };
  const TuningReport report = tune(fastest_is("found 20"), {.budget_seconds = 3});
  EXPECT_TRUE(report.complete);
  EXPECT_THAT(report.ranges, Each(Field(&TunedRange::tactic, "found 20")));
  EXPECT_GT(seconds, 2);
  EXPECT_LE(seconds, 3);
}

TEST_F(Tuner, LaterCallsGoOnWhereTheBudgetEndedAndThenTimeNothing) {
  EXPECT_TRUE(tune(fastest_is("1"), {.budget_seconds = 0}).ranges.empty());
  const TuningReport first = tune(fastest_is("1"), {.budget_seconds = 0.05});
  ASSERT_FALSE(first.complete);
  ASSERT_FALSE(first.ranges.empty());

  const TuningReport second = tune(fastest_is("2"), {});
  EXPECT_TRUE(second.complete);
  EXPECT_EQ(second.ranges.front().tactic, "1");
  EXPECT_EQ(second.ranges.back().tactic, "2");

  timings.clear();
  const TuningReport third = tune(fastest_is("3"), {});
  EXPECT_TRUE(third.complete);
  EXPECT_EQ(third.ranges.size(), second.ranges.size());
  EXPECT_EQ(third.ranges.back().us, 80);
  EXPECT_TRUE(timings.empty());
  EXPECT_EQ(preparations, 2);
}

TEST_F(Tuner, ACachedTacticThatCannotRunIsTunedAgain) {
  store.record(key, {{1, {1, "gone", 1, 1}}});
  EXPECT_EQ(tune(fastest_is("1"), {.max_tokens = 1}).ranges.at(0).tactic, "1");
  EXPECT_EQ(store.entries().at(key).at(1).tactic, "1");
}

TEST_F(Tuner, TheBaselineIsAlwaysTimedAndLimitsAWinnersReach) {
  baseline = table.find("hopeless");
  EXPECT_EQ(tune(fastest_is("hopeless"), {.max_tokens = 1, .budget_seconds = 0.003}).ranges.at(0).tactic,
            "hopeless");
  const auto truth = [](const std::string& tactic, std::int64_t tokens) {
    if (tactic == "hopeless") return tokens < 16 ? 50 : 100;
    return tactic == "1" ? 80 : 100;
  };
  const TunedRange range = tune(truth, {.max_tokens = 16}).ranges.back();
  EXPECT_EQ(range.tactic, "1");
  EXPECT_EQ(range.first_tokens, 16);
}

TEST_F(Tuner, ThrowingFromTheProgressKeepsWhatIsDone) {
  const auto stop_at_eight = [](std::int64_t tokens, std::size_t done, std::size_t total) {
    if (tokens == 8) fail(ErrorCode::io, "stopped at ", done, " of ", total);
  };
  const TuneOptions options{.max_tokens = 16, .progress = stop_at_eight};
  EXPECT_THAT([&] { tune(fastest_is("1"), options); }, refuses(ErrorCode::io, "stopped at 3 of 5"));
  EXPECT_EQ(store.entries().at(key).size(), 3U);
}

TEST_F(Tuner, RefusesOptionsOutOfRange) {
  const auto with = [&](const TuneOptions& options) {
    return [this, options] { tune(fastest_is("1"), options); };
  };
  EXPECT_THAT(with({.max_tokens = 0}), refuses(ErrorCode::invalid_argument, "from 1 to 65536"));
  EXPECT_THAT(with({.tokens = {8, 0}}), refuses(ErrorCode::invalid_argument, "from 1 to 65536"));
  EXPECT_THAT(with({.max_tokens = 65537}), refuses(ErrorCode::invalid_argument, "from 1 to 65536"));
  EXPECT_THAT(with({.budget_seconds = -1}), refuses(ErrorCode::invalid_argument, "budget"));
  EXPECT_THAT(with({.budget_seconds = std::nan("")}), refuses(ErrorCode::invalid_argument, "budget"));
}

}  // namespace
}  // namespace garfish::detail
