#pragma once

#include "garfish/matrix.hpp"

// Checks of a host matrix at the speed of memory. Each passes an absent one.

namespace garfish::detail {

/// Whether all are finite, and for e4m3 also without a sign.
bool are_plain_scales(const ConstMatrix& scales);

/// Whether they are unsigned zero points in the range of codes with so many bits.
bool are_plain_zeros(const ConstMatrix& zeros, int bits);

}  // namespace garfish::detail
