#include "garfish/norm.hpp"

#include "devices/backends.hpp"
#include "layer/operands.hpp"

namespace garfish {

void rms_norm(const ConstMatrix& x, const RmsNorm& norm, const Matrix& y, Stream stream,
              const ConstMatrix& residual, const Matrix& sum) {
  detail::check_norm_operands(x, norm, y, residual, sum);
  if (x.rows == 0) return;
  const detail::Jobs& jobs = detail::backend_of(x.device).jobs();
  jobs.prepare_row_passes(x.dtype);
  jobs.pass_over_rows({.x = x, .finish = {.residual = residual}, .sum = sum, .norm = norm, .to = y},
                      /*dependent=*/true, stream);
}

}  // namespace garfish
