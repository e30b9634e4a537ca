#include "backend/aligned_rows.hpp"

#include <limits>

#include "core/sizes.hpp"

namespace garfish::detail {
namespace {

constexpr int row_alignment = 16;

}  // namespace

bool has_aligned_rows(const ConstMatrix& matrix) {
  const std::int64_t stride = matrix.row_stride;
  const bool stride_fits = stride >= matrix.columns && stride <= std::numeric_limits<int>::max() &&
                           stride == aligned_stride(matrix.dtype, stride);
  return is_aligned(matrix.data, row_alignment) && matrix.column_stride == 1 &&
         (matrix.rows == 1 || stride_fits);
}

std::int64_t aligned_stride(DType dtype, std::int64_t columns) {
  return round_up(columns, row_alignment * 8 / bit_width(dtype));
}

std::size_t aligned_matrix_size(DType dtype, std::int64_t rows, std::int64_t columns) {
  const std::int64_t bytes = rows * aligned_stride(dtype, columns) * bit_width(dtype) / 8;
  return round_up(static_cast<std::size_t>(bytes), workspace_alignment);
}

Matrix aligned_matrix_at(std::byte* address, DType dtype, std::int64_t rows, std::int64_t columns,
                         Device device) {
  return Matrix(address, dtype, {rows, columns}, device).with_row_stride(aligned_stride(dtype, columns));
}

}  // namespace garfish::detail
