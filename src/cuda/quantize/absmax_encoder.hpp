#pragma once

#include <cmath>

#include "core/host_device.hpp"
#include "weights/grid.hpp"

namespace garfish::detail::gpu {

/// `Grid::level` for an `absmax` grid of 16-bit weights, in a third of the instructions.
///
/// Correcting the product with the rounded reciprocal once, by its remainder, gives IEEE's quotient as long
/// as nothing underflows. No quotient needs clamping, since even the least bf16 leaves its divisor nine bits.
class AbsmaxEncoder {
 public:
  GARFISH_HOST_DEVICE explicit AbsmaxEncoder(const Grid& grid)
      : boost_(grid.divisor < 0x1p-64F ? 0x1p64F : 1),
        divisor_(std::isinf(grid.divisor) ? 1 : grid.divisor * boost_),
        reciprocal_(1 / divisor_) {}

  [[nodiscard]] GARFISH_HOST_DEVICE int level(float weight) const {
    const float dividend = weight * boost_;
    const float estimate = dividend * reciprocal_;
    return round_away(std::fma(std::fma(-estimate, divisor_, dividend), reciprocal_, estimate));
  }

 private:
  float boost_;  ///< Lifts a tiny group clear of the subnormals.
  float divisor_;
  float reciprocal_;
};

}  // namespace garfish::detail::gpu
