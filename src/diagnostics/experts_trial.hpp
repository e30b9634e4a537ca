#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/timer.hpp"
#include "diagnostics/cold_copies.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish::detail {

/// Seeded random input and routings for a layer of experts, with room for a call, and the means to judge one.
///
/// The down product rounds what the up product gives it, so no useful bound covers a whole call. Each step is
/// judged by itself instead, from what the call left in its workspace.
class ExpertsTrial {
 public:
  /// `weights` outlives the trial.
  ExpertsTrial(const ExpertWeights& weights, const ExpertsSpec& spec, Device device, std::int64_t tokens,
               std::int64_t routings = 1, bool skewed = false);

  /// Makes room for the layer, and fills that and y with NaN, so that what is left unwritten fails.
  void prepare(const Experts& layer);
  /// Enqueues a call with one of the routings, which take turns.
  void run(const Experts& layer, std::int64_t index, Stream stream);
  /// Judges the last call, which `layer` made. It compares the products of at most `most_experts` experts.
  [[nodiscard]] Verification judge(const Experts& layer, int most_experts) const;
  /// Microseconds for a call, over all routings and copies. Throws if the last one's output is wrong.
  [[nodiscard]] double checked_us(const Experts& layer, const ColdCopies& packed, Effort effort);

  [[nodiscard]] const Matrix& y() const { return y_; }
  /// The mean number of the layer's experts that a routing reaches, and of its routes that do.
  [[nodiscard]] double reached_experts() const { return reached_experts_; }
  [[nodiscard]] double held_routes() const { return held_routes_; }

 private:
  [[nodiscard]] Routing routing_at(std::int64_t index) const;

  const ExpertWeights& weights_;
  Mixture mixture_;
  std::int64_t routings_;
  std::int64_t last_routing_ = 0;
  std::vector<std::int32_t> ids_;  ///< Of all routings, as they are on the device.
  double reached_experts_ = 0;
  double held_routes_ = 0;
  std::vector<std::shared_ptr<const void>> owners_;
  Matrix x_;
  Routing all_routings_;
  Matrix y_;
  Buffer workspace_;
};

/// Enough copies that a call with one token finds none of its experts in a cache. Waits for them.
ColdCopies cold_copies_of(const ExpertWeights& weights, const ExpertsSpec& spec, Device device);

/// How many routings make a series that is long enough to time, and a fair sample of all routings.
std::int64_t count_routings(const ExpertsSpec& spec, std::int64_t tokens, const ColdCopies& packed);

}  // namespace garfish::detail
