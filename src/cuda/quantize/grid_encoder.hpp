#pragma once

#include <cmath>

#include "core/host_device.hpp"
#include "quantizer/grid.hpp"

namespace garfish::detail::gpu {

/// Divides 16-bit weights by the divisor of a grid that has no offset, in a third of the instructions.
///
/// It multiplies by the rounded reciprocal, and corrects the result once with its remainder. That gives
/// IEEE's quotient as long as nothing underflows.
class GridEncoder {
 public:
  GARFISH_HOST_DEVICE explicit GridEncoder(const Grid& grid)
      : boost_(grid.divisor < 0x1p-64F ? 0x1p64F : 1),
        divisor_(std::isinf(grid.divisor) ? 1 : grid.divisor * boost_),
        reciprocal_(1 / divisor_) {}

  [[nodiscard]] GARFISH_HOST_DEVICE float quotient(float weight) const {
    const float dividend = weight * boost_;
    const float estimate = dividend * reciprocal_;
    return std::fma(std::fma(-estimate, divisor_, dividend), reciprocal_, estimate);
  }

  /// `Grid::level` for `absmax`. No quotient needs clamping, since even the smallest bf16 gives a divisor
  /// with nine significant bits.
  [[nodiscard]] GARFISH_HOST_DEVICE int absmax_level(float weight) const {
    return round_away(quotient(weight));
  }

 private:
  float boost_;  ///< Lifts a tiny group clear of the subnormals.
  float divisor_;
  float reciprocal_;
};

}  // namespace garfish::detail::gpu
