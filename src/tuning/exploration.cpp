#include "tuning/exploration.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <set>
#include <utility>

namespace garfish::detail {
namespace {

using Axes = SettingSpace::mapped_type;

/// A setting this much slower than the best has no neighbours worth trying early.
constexpr double promising_ratio = 1.3;
/// Each time one of a setting's neighbours is timed, the setting counts as this much slower, so that other
/// settings get their turn.
constexpr double fatigue = 1.003;

/// The farthest first, so that the next is at the back.
std::vector<Setting> neighbours_of(const Setting& centre, const Axes& axes) {
  std::multimap<std::ptrdiff_t, Setting, std::greater<>> by_distance;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    const auto own = std::ranges::lower_bound(axes[axis], centre.values[axis]);
    for (auto value = axes[axis].begin(); value != axes[axis].end(); ++value) {
      by_distance.emplace(std::abs(value - own), centre)->second.values[axis] = *value;
    }
  }
  std::vector<Setting> neighbours;
  neighbours.reserve(by_distance.size());
  for (auto& [distance, setting] : by_distance) neighbours.push_back(std::move(setting));
  return neighbours;
}

class Explorer {
 public:
  Explorer(const SettingSpace& space, const TimeSetting& time, const std::function<bool()>& is_open)
      : space_(space), time_(time), is_open_(is_open) {}

  /// Whether the setting was new and could run.
  bool visit(const Setting& setting) {
    if (!is_open_() || !visited_.insert(setting).second) return false;
    const std::optional<double> us = time_(setting);
    if (!us) return false;
    best_us_ = std::min(best_us_, *us);
    const auto axes = space_.find(setting.algorithm);
    if (axes != space_.end() && *us <= promising_ratio * best_us_)
      frontier_.emplace(*us, neighbours_of(setting, axes->second));
    return true;
  }

  void follow_the_fastest() {
    while (is_open_() && !frontier_.empty() && frontier_.begin()->first <= promising_ratio * best_us_) {
      auto centre = frontier_.extract(frontier_.begin());
      if (visit(centre.mapped().back())) centre.key() *= fatigue;
      centre.mapped().pop_back();
      if (!centre.mapped().empty()) frontier_.insert(std::move(centre));
    }
  }

  /// Counts through the product of the axes like an odometer.
  void visit_all(int algorithm, const Axes& axes) {
    std::vector<std::size_t> digits(axes.size());
    for (std::size_t carried = 0; carried < axes.size() && is_open_();) {
      Setting setting{algorithm, {}};
      for (std::size_t axis = 0; axis < axes.size(); ++axis)
        setting.values.push_back(axes[axis][digits[axis]]);
      if (visit(setting)) follow_the_fastest();
      for (carried = 0; carried < axes.size() && ++digits[carried] == axes[carried].size(); ++carried)
        digits[carried] = 0;
    }
  }

 private:
  const SettingSpace& space_;
  const TimeSetting& time_;
  const std::function<bool()>& is_open_;
  std::set<Setting> visited_;
  /// The neighbours still to try, by the time of the setting that they surround.
  std::multimap<double, std::vector<Setting>> frontier_;
  double best_us_ = std::numeric_limits<double>::infinity();
};

}  // namespace

void explore(const SettingSpace& space, const std::vector<Setting>& seeds, const TimeSetting& time,
             const std::function<bool()>& is_open) {
  Explorer explorer(space, time, is_open);
  for (const Setting& seed : seeds) explorer.visit(seed);
  explorer.follow_the_fastest();
  for (const auto& [algorithm, axes] : space) explorer.visit_all(algorithm, axes);
}

}  // namespace garfish::detail
