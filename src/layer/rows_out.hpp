#pragma once

#include <cstddef>

#include "backend/jobs.hpp"
#include "layer/reducer.hpp"

namespace garfish::detail {

/// The last steps of a call, for whole rows of y.
struct RowsOut {
  const Jobs& jobs;
  Matrix y;
  ConstMatrix residual;
  RmsNorm next_norm;
  Matrix normed;
  bool dependent_launch;
  bool overlaps;  ///< As in `ProductTraits`.
  Stream stream;

  /// For a y that is complete, with any residual.
  void normalize() const;
  /// Gives y the sum over ranks, and then the residual and the norm. `spare` has room for y.
  void sum(const Part& part, Reducer& reducer, std::byte* spare) const;
};

}  // namespace garfish::detail
