#pragma once

#include <compare>
#include <functional>
#include <map>
#include <optional>
#include <vector>

namespace garfish::detail {

/// One of several algorithms, with a value for each of its settings.
struct Setting {
  int algorithm = 0;
  std::vector<int> values;

  friend auto operator<=>(const Setting&, const Setting&) = default;
};

/// For each algorithm, the ascending values that each of its settings may have; at least one for each.
using SettingSpace = std::map<int, std::vector<std::vector<int>>>;

/// Microseconds, or nothing if the setting cannot run.
using TimeSetting = std::function<std::optional<double>(const Setting&)>;

/// Times settings, each once, while `is_open()`: the seeds, then those that differ in one value from the
/// fastest so far, the nearest first, and then all the rest. Seeds may lie outside the space.
void explore(const SettingSpace& space, const std::vector<Setting>& seeds, const TimeSetting& time,
             const std::function<bool()>& is_open);

}  // namespace garfish::detail
