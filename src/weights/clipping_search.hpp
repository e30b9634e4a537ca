#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "core/host_device.hpp"
#include "weights/dense_group.hpp"
#include "weights/grid.hpp"

namespace garfish::detail {

/// Finds a group's grid of least squared error among the unclipped one and some that cover less.
///
/// Candidates are judged a batch at a time. A CPU gives each a vector lane, and every sum still runs through
/// the weights in order, as it does in a GPU's thread.
class ClippingSearch {
 public:
  GARFISH_HOST_DEVICE ClippingSearch(const GridRule& rule, Range range) : rule_(rule), range_(range) {}

  template <class Element>
  [[nodiscard]] GARFISH_HOST_DEVICE Grid best_grid(const DenseGroup<Element>& weights) const {
    const int rounds = even_rounds + (rule_.scheme.zero_kind == ZeroKind::symmetric ? 0 : 1);
    double error_to_beat = std::numeric_limits<double>::infinity();
    Clip best = no_clip();
    for (int round = 0; round < rounds; ++round) {
      const Clip centre = best;
      Batch batch;
      for (int slot = 0; slot < batch_size; ++slot) batch.set(slot, grid_for(candidate(round, slot, centre)));
      for (int index = 0; index < weights.size; ++index) batch.add(weights[index], rule_.max_code());
      for (int slot = 0; slot < batch_size; ++slot) {
        if (batch.errors[slot] < error_to_beat) {
          error_to_beat = batch.errors[slot] * clear_margin;
          best = candidate(round, slot, centre);
        }
      }
    }
    return grid_for(best);
  }

 private:
  static constexpr int batch_size = 8;
  static constexpr int even_rounds = 3;
  /// Wider than the rounding errors of the longest sum, so that a winner is better in exact arithmetic too.
  static constexpr double clear_margin = 1 - 0x1p-24;

  /// Notches by which each end of the range moves inwards.
  struct Clip {
    int low;
    int high;
  };

  struct Batch {
    std::array<float, batch_size> scales{};
    std::array<float, batch_size> divisors{};
    std::array<float, batch_size> offsets{};
    std::array<float, batch_size> zeros{};
    std::array<double, batch_size> errors{};

    GARFISH_HOST_DEVICE void set(int slot, const Grid& grid) {
      scales[slot] = grid.scale;
      divisors[slot] = grid.divisor;
      offsets[slot] = grid.offset;
      zeros[slot] = grid.zero;
    }

    /// In f64, where no square of an f32 overflows or vanishes.
    GARFISH_HOST_DEVICE void add(float weight, float max_code) {
      GARFISH_LANE_LOOP
      for (int slot = 0; slot < batch_size; ++slot) {
        const Grid grid{scales[slot], divisors[slot], offsets[slot], zeros[slot]};
        const double error = grid.level(weight, max_code) * double{grid.scale} + grid.offset - weight;
        errors[slot] += error * error;
      }
    }
  };

  /// Stands for the grid of the unclipped method itself.
  static constexpr Clip no_clip() { return {-1, -1}; }

  /// The first rounds clip both ends alike. The last moves one end of their winner at a time.
  static constexpr Clip candidate(int round, int slot, Clip centre) {
    if (round < even_rounds) return {round * batch_size + slot - 1, round * batch_size + slot - 1};
    const int move = (slot % 2 == 0 ? 2 : -2) * (slot / 2 % 2 + 1);
    const bool moves_low = slot < batch_size / 2;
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
