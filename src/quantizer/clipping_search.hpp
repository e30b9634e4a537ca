#pragma once

#include <algorithm>
#include <array>

#include "core/host_device.hpp"
#include "quantizer/dense_group.hpp"
#include "quantizer/error_bounds.hpp"
#include "quantizer/grid.hpp"

namespace garfish::detail {

/// Finds a group's grid of least squared error among the unclipped one and some that cover less.
class ClippingSearch {
 public:
  GARFISH_HOST_DEVICE ClippingSearch(const GridRule& rule, Range range) : rule_(rule), range_(range) {}

  template <class Group>
  [[nodiscard]] GARFISH_HOST_DEVICE Grid best_grid(const Group& weights) const {
    const int rounds = even_rounds + (rule_.scheme.zero_kind == ZeroKind::symmetric ? 0 : 1);
    Candidate best{};
    GARFISH_ROLLED_LOOP
    for (int round = 0; round < rounds; ++round) {
      const Clip centre = best.clip;
      std::array<Grid, batch_size> grids;
      GARFISH_ROLLED_LOOP
      for (int trial = 0; trial < batch_size; ++trial) grids[trial] = grid_for(clip_at(round, trial, centre));
      const ErrorEstimates estimates(weights, grids, rule_);
      GARFISH_ROLLED_LOOP
      for (int trial = 0; trial < batch_size; ++trial) {
        Candidate next{clip_at(round, trial, centre), grids[trial], estimates.bounds(trial, grids[trial])};
        if (round + trial == 0) {
          best = next;
          // `absmax` divides by a scale that is not rounded yet, which estimates do not allow for.
          if (rule_.scheme.zero_kind == ZeroKind::symmetric) make_exact(best, weights);
        } else if (beats(next, best, weights)) {
          best = next;
        }
      }
    }
    return best.grid;
  }

 private:
  static constexpr int batch_size = ErrorEstimates::grids;
  static constexpr int even_rounds = 3;
  /// A winner must be better by this factor. The margin exceeds the rounding error of the longest sum, so the
  /// winner is better in exact arithmetic too.
  static constexpr double clear_margin = 1 - 0x1p-24;

  /// The number of steps by which each end of the range moves inwards.
  struct Clip {
    int low;
    int high;
  };

  struct Candidate {
    Clip clip;
    Grid grid;
    ErrorBounds error;
  };

  template <class Group>
  GARFISH_HOST_DEVICE void make_exact(Candidate& candidate, const Group& weights) const {
    ErrorBounds& error = candidate.error;
    error.least = error.most = exact_error(weights, candidate.grid, rule_.max_code());
  }

  template <class Group>
  GARFISH_HOST_DEVICE bool beats(Candidate& next, Candidate& best, const Group& weights) const {
    if (next.error.least >= best.error.most * clear_margin || next.grid == best.grid) return false;
    if (next.error.most < best.error.least * clear_margin) return true;
    make_exact(next, weights);
    if (best.error.least != best.error.most) make_exact(best, weights);
    return next.error.most < best.error.least * clear_margin;
  }

  /// Stands for the grid of the unclipped method itself.
  static constexpr Clip no_clip() { return {-1, -1}; }

  /// The first rounds clip both ends alike. The last moves one end of their winner at a time.
  static constexpr Clip clip_at(int round, int trial, Clip centre) {
    if (round < even_rounds) return {round * batch_size + trial - 1, round * batch_size + trial - 1};
    const int move = (trial % 2 == 0 ? 2 : -2) * (trial / 2 % 2 + 1);
    const bool moves_low = trial < batch_size / 2;
    return {std::max(centre.low + (moves_low ? move : 0), 0),
            std::max(centre.high + (moves_low ? 0 : move), 0)};
  }

  [[nodiscard]] GARFISH_HOST_DEVICE Grid grid_for(Clip clip) const {
    if (clip.low == no_clip().low) return rule_.unclipped(range_);
    // With 8 bits a finer step gains so little that only slight clipping ever pays.
    const float notch = rule_.scheme.weight_type == WeightType::int4 ? 0.025F : 0.002F;
    const float pivot = rule_.scheme.zero_kind == ZeroKind::offset ? range_.low / 2 + range_.high / 2 : 0;
    return rule_.covering({range_.low - (range_.low - pivot) * (notch * static_cast<float>(clip.low)),
                           range_.high - (range_.high - pivot) * (notch * static_cast<float>(clip.high))});
  }

  GridRule rule_;
  Range range_;
};

}  // namespace garfish::detail
