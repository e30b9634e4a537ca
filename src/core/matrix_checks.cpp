#include "core/matrix_checks.hpp"

#include <functional>

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {
namespace {

/// Separate columns of one buffer have overlapping extents, but no element in common.
bool are_side_by_side(const ConstMatrix& one, const ConstMatrix& other) {
  const auto has_whole_rows = [](const ConstMatrix& view) {
    return view.column_stride == 1 || view.columns == 1;
  };
  const std::int64_t stride = other.row_stride;
  if (one.dtype != other.dtype || one.row_stride != stride || stride == 0) return false;
  if (!has_whole_rows(one) || !has_whole_rows(other)) return false;
  const std::int64_t distance = (extent_of(other).data() - extent_of(one).data()) / byte_width(other.dtype);
  const std::int64_t first_column = (distance % stride + stride) % stride;
  return first_column >= one.columns && first_column + other.columns <= stride;
}

}  // namespace

std::size_t extent_bytes(const ConstMatrix& matrix) {
  if (matrix.rows == 0 || matrix.columns == 0) return 0;
  const std::int64_t last = checked_sum(checked_product(matrix.rows - 1, matrix.row_stride),
                                        checked_product(matrix.columns - 1, matrix.column_stride));
  return ceil_div(static_cast<std::size_t>(checked_product(checked_sum(last, 1), bit_width(matrix.dtype))),
                  8);
}

std::span<const std::byte> extent_of(const ConstMatrix& matrix) {
  return {static_cast<const std::byte*>(matrix.data), extent_bytes(matrix)};
}

bool overlap(std::span<const std::byte> one, std::span<const std::byte> other) {
  constexpr std::less before;
  return !one.empty() && !other.empty() && before(one.data(), other.data() + other.size()) &&
         before(other.data(), one.data() + one.size());
}

bool are_apart(const ConstMatrix& one, const ConstMatrix& other) {
  return !overlap(extent_of(one), extent_of(other)) || are_side_by_side(one, other);
}

bool coincide(const ConstMatrix& one, const ConstMatrix& other) {
  return one.data == other.data && one.rows == other.rows && one.columns == other.columns &&
         bit_width(one.dtype) == bit_width(other.dtype) &&
         (one.row_stride == other.row_stride || one.rows == 1) &&
         (one.column_stride == other.column_stride || one.columns == 1);
}

void check_matrix(std::string_view role, const ConstMatrix& matrix, std::int64_t rows, std::int64_t columns,
                  Device device) {
  require(bit_width(matrix.dtype) != 0, role, " has the unknown type ", static_cast<int>(matrix.dtype));
  require(matrix.rows >= 0 && matrix.columns >= 0, role, " has a negative dimension");
  require(matrix.rows == rows && matrix.columns == columns, role, " is [", matrix.rows, ", ", matrix.columns,
          "] but must be [", rows, ", ", columns, "]");
  require(matrix.row_stride >= 0 && matrix.column_stride >= 0, role, " has a negative stride");
  checked_product(rows, columns);
  if (extent_bytes(matrix) == 0) return;
  require(matrix.data != nullptr, role, " is null");
  if (matrix.device != device) {
    fail(ErrorCode::invalid_argument, role, " is on ", matrix.device.name(), " but must be on ",
         device.name());
  }
  const auto element_bytes = static_cast<std::size_t>(ceil_div(bit_width(matrix.dtype), 8));
  require(!device.is_cuda() || is_aligned(matrix.data, element_bytes), role, " must be aligned to its ",
          element_bytes, "-byte elements");
}

void check_float(std::string_view role, const ConstMatrix& matrix) {
  require(is_float(matrix.dtype), role, " is ", name(matrix.dtype), " but must be f32, f16 or bf16");
}

void check_dtype(std::string_view role, const ConstMatrix& matrix, DType dtype) {
  if (matrix.dtype != dtype) {
    fail(ErrorCode::invalid_argument, role, " is ", name(matrix.dtype), " but must be ", name(dtype));
  }
}

void check_distinct_elements(std::string_view role, const ConstMatrix& matrix) {
  const auto rows_are_apart = [](const ConstMatrix& view) {
    return (view.columns <= 1 || view.column_stride > 0) &&
           (view.rows <= 1 || view.row_stride > (view.columns - 1) * view.column_stride);
  };
  require(extent_bytes(matrix) == 0 || rows_are_apart(matrix) || rows_are_apart(matrix.transposed()), role,
          " has strides (", matrix.row_stride, ", ", matrix.column_stride,
          ") that make its elements overlap");
}

void check_float_output(std::string_view role, const ConstMatrix& matrix, std::int64_t rows,
                        std::int64_t columns, Device device) {
  check_matrix(role, matrix, rows, columns, device);
  check_float(role, matrix);
  check_distinct_elements(role, matrix);
}

}  // namespace garfish::detail
