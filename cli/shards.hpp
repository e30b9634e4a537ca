#pragma once

#include <vector>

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

}  // namespace garfish::cli
