#pragma once

#include "garfish/matrix.hpp"

// Fast checks of a host matrix, at the speed of memory. An absent matrix passes.

namespace garfish::detail {

/// Whether all are finite, and for e4m3 also without a sign.
bool are_plain_scales(const ConstMatrix& scales);

/// Whether they are unsigned zero points in the range of codes with this many bits.
bool are_plain_zeros(const ConstMatrix& zeros, int bits);

}  // namespace garfish::detail
