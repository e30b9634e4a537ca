#pragma once

#include "garfish/weights.hpp"

namespace garfish::detail {

/// Whether all are finite, and for e4m3 also without a sign. Absent ones pass.
bool are_plain_scales(const ConstMatrix& scales);

/// `check_group_values` for the weights of an `ImportedLayer`, at the speed of memory if they pass.
void check_imported_values(const Weights& weights);

}  // namespace garfish::detail
