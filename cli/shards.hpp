#pragma once

#include <vector>

#include "garfish/expert_weights.hpp"
#include "garfish/linear.hpp"
#include "garfish/shard.hpp"

namespace garfish::cli {

/// A layer of the host and its shards, to be compared.
class Shards {
 public:
  /// There are fewer than `ranks` if the axis is shorter than that.
  Shards(Weights whole, Axis axis, int ranks);

  [[nodiscard]] const std::vector<Weights>& parts() const { return parts_; }

  /// Whether their dequantized weights, side by side, have the whole's bits.
  [[nodiscard]] bool hold_the_weights() const;
  /// Whether their outputs, joined or added, are the whole's to within rounding. All run weight-only, since
  /// each shard would find other scales for its activations.
  [[nodiscard]] bool give_the_outputs(DType dtype, Device device, const LinearOptions& options) const;

 private:
  Weights whole_;
  Axis axis_;
  std::vector<Weights> parts_;
};

/// The shares of a layer of experts, of which there are fewer than `ranks` if the axis is shorter than that.
std::vector<ExpertWeights> shards_of(const ExpertWeights& whole, ExpertAxis axis, int ranks);

/// Whether the shares' weight-only outputs add up to the whole's to within rounding, with every expert in
/// use.
bool add_up(const std::vector<ExpertWeights>& parts, const ExpertWeights& whole, DType dtype, Device device,
            const LinearOptions& options);

}  // namespace garfish::cli
