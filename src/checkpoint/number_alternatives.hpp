#pragma once

#include <string>
#include <utility>
#include <vector>

#include "checkpoint/patterns.hpp"

namespace garfish::detail {

/// Alternatives of a regular expression for some numbers, which come in order. Ten that differ only in their
/// last digit become one, and so do ten of those. A reader tries the alternatives on every layer, so with one
/// for each block its time would grow as the square of their count.
class NumberAlternatives {
 public:
  void add(std::string number) {
    runs_.push_back({std::move(number), 0});
    while (ends_with_ten_of_a_kind()) {
      runs_.resize(runs_.size() - 9);
      runs_.back().stem.pop_back();
      ++runs_.back().free_digits;
    }
  }

  /// Joined by "|", in as many lists as the limit on a pattern's length calls for.
  [[nodiscard]] std::vector<std::string> lists() const {
    std::vector<std::string> lists;
    for (const Run& run : runs_) {
      if (lists.empty() || lists.back().size() > max_pattern_length / 2) {
        lists.push_back(run.stem);
      } else {
        lists.back() += "|" + run.stem;
      }
      for (int digit = 0; digit < run.free_digits; ++digit) lists.back() += "[0-9]";
    }
    return lists;
  }

 private:
  struct Run {
    std::string stem;
    int free_digits;

    bool operator==(const Run&) const = default;
  };

  [[nodiscard]] bool ends_with_ten_of_a_kind() const {
    if (runs_.size() < 10 || runs_.back().stem.empty()) return false;
    Run expected = runs_.back();
    expected.stem.back() = '0';
    for (auto run = runs_.end() - 10; run != runs_.end(); ++run, ++expected.stem.back()) {
      if (*run != expected) return false;
    }
    return true;
  }

  std::vector<Run> runs_;
};

}  // namespace garfish::detail
