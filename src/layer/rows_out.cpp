#include "layer/rows_out.hpp"

namespace garfish::detail {

void RowsOut::normalize() const {
  if (normed.data != nullptr)
    jobs.pass_over_rows({.x = y, .norm = next_norm, .to = normed}, dependent_launch && overlaps, stream);
}

void RowsOut::sum(const Part& part, Reducer& reducer, std::byte* spare) const {
  // y may be the residual, so it can take neither this rank's part nor the bare sum.
  const bool has_residual = residual.data != nullptr;
  const Matrix bare = has_residual ? Matrix(spare, y.dtype, {y.rows, y.columns}, y.device) : y;
  reducer.sum(part, bare, dependent_launch, stream);

  const Finish finish{.residual = residual};
  const bool dependent = dependent_launch && overlaps;
  if (normed.data != nullptr) {
    jobs.pass_over_rows({.x = bare, .finish = finish, .sum = y, .norm = next_norm, .to = normed}, dependent,
                        stream);
  } else if (has_residual) {
    jobs.pass_over_rows({.x = bare, .finish = finish, .to = y}, dependent, stream);
  }
}

}  // namespace garfish::detail
