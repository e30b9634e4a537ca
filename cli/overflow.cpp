#include "overflow.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "owned_matrix.hpp"

namespace garfish::cli {
namespace {

bool is_all_finite(const ConstMatrix& matrix) {
  if (matrix.rows == 0) return true;
  // A few rows at a time, so that a large layer is never held twice.
  const std::int64_t step = std::min((std::int64_t{1} << 20) / matrix.columns + 1, matrix.rows);
  const OwnedMatrix wide(DType::f32, step, matrix.columns, matrix.device);
  std::vector<float> values;
  for (std::int64_t first = 0; first < matrix.rows; first += step) {
    ConstMatrix from = matrix;
    Matrix to = wide.view;
    from.data =
        static_cast<const std::byte*>(matrix.data) + first * matrix.row_stride * bit_width(from.dtype) / 8;
    from.rows = to.rows = std::min(step, matrix.rows - first);
    convert(from, to);
    values.resize(to.rows * to.columns);
    copy(values.data(), Device::cpu(), to.data, to.device, values.size() * sizeof(float));
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return false;
  }
  return true;
}

}  // namespace

void check_range(std::string_view subject, const ConstMatrix& from, const ConstMatrix& result) {
  if (is_all_finite(result) || !is_all_finite(from)) return;
  throw std::runtime_error(fmt::format("{} has values past the range of {}{}", subject, name(result.dtype),
                                       result.dtype == DType::f16 ? "; use --dtype bf16" : ""));
}

}  // namespace garfish::cli
