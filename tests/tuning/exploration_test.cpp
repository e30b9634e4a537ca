#include "tuning/exploration.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

namespace garfish::detail {
namespace {

std::vector<int> values_below(int count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

/// The settings in the order in which they were timed, up to `most` of them.
std::vector<Setting> trace(const SettingSpace& space, const std::vector<Setting>& seeds,
                           const TimeSetting& time, std::size_t most = 1'000'000) {
  std::vector<Setting> timed;
  explore(
      space, seeds, [&](const Setting& setting) { return time(timed.emplace_back(setting)); },
      [&] { return timed.size() < most; });
  return timed;
}

TEST(Exploration, TimesTheSeedsFirstAndThenEverySettingOnce) {
  std::mt19937 random(3);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  for (int round = 0; round < 100; ++round) {
    SettingSpace space;
    std::size_t size = 0;
    for (int algorithm = below(4); algorithm >= 0; --algorithm) {
      const auto& axes = space[algorithm] = {values_below(1 + below(5)), values_below(1 + below(5)),
                                             values_below(1 + below(3))};
      size += axes[0].size() * axes[1].size() * axes[2].size();
    }
    const Setting outside{9, {0, 0, 0}};
    const std::vector<Setting> timed = trace(space, {outside, {0, {0, 0, 0}}}, [&](const Setting&) {
      return below(3) == 0 ? std::nullopt : std::optional(10.0 + below(6));
    });
    ASSERT_EQ(timed[0], outside);
    ASSERT_EQ(timed[1], (Setting{0, {0, 0, 0}}));
    ASSERT_EQ(timed.size(), size + 1);
    ASSERT_EQ(std::set(timed.begin(), timed.end()).size(), timed.size());
  }
}

TEST(Exploration, WalksDownhillWellBeforeItHasSeenEverything) {
  const SettingSpace space{{1, {values_below(600), values_below(50), values_below(10)}}};
  const Setting best{1, {310, 20, 7}};
  const auto time = [&](const Setting& setting) {
    double us = 50;
    for (std::size_t axis = 0; axis < 3; ++axis) us += std::abs(setting.values[axis] - best.values[axis]);
    return us;
  };
  EXPECT_THAT(trace(space, {{1, {300, 25, 2}}}, time, 150), ::testing::Contains(best));
}

TEST(Exploration, StopsWhenItIsClosed) {
  const SettingSpace space{{1, {values_below(1000), values_below(1000), values_below(1000)}}};
  for (const std::size_t most : {0, 1, 40}) {
    EXPECT_EQ(trace(space, {{1, {5, 5, 5}}}, [](const Setting&) { return std::nullopt; }, most).size(), most);
  }
}

}  // namespace
}  // namespace garfish::detail
