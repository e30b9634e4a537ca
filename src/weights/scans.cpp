#include "weights/scans.hpp"

#include <algorithm>

#include "core/elements.hpp"

namespace garfish::detail {
namespace {

template <class Bits>
Bits largest_in_run(const void* data, std::int64_t first, std::int64_t count, Bits mask) {
  Bits largest = 0;
  for (std::int64_t index = first; index < first + count; ++index) {
    const Bits bits = load<Bits>(data, index) & mask;
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

/// The largest of a matrix's elements as plain bits, under a mask.
template <class Bits>
Bits largest_bits(ConstMatrix matrix, Bits mask) {
  // A stride of 0 only repeats elements.
  if (matrix.row_stride == 0) matrix.rows = 1;
  if (matrix.column_stride == 0) matrix.columns = 1;
  if (matrix.column_stride != 1) matrix = matrix.transposed();
  if (matrix.column_stride == 1 && matrix.row_stride == matrix.columns)
    return largest_in_run(matrix.data, 0, matrix.rows * matrix.columns, mask);
  const std::int64_t run = matrix.column_stride == 1 ? matrix.columns : 1;
  Bits largest = 0;
  for (std::int64_t row = 0; row < matrix.rows; ++row) {
    for (std::int64_t column = 0; column < matrix.columns; column += run)
      largest = std::max(largest, largest_in_run(matrix.data, element_index(matrix, row, column), run, mask));
  }
  return largest;
}

}  // namespace

bool are_plain_zeros(const ConstMatrix& zeros, int bits) {
  return zeros.data == nullptr ||
         (zeros.dtype == DType::uint8 && (bits == 8 || largest_bits<std::uint8_t>(zeros, 0xFF) < 16));
}

bool are_plain_scales(const ConstMatrix& scales) {
  if (scales.data == nullptr) return true;
  switch (scales.dtype) {
    case DType::f32: return largest_bits<std::uint32_t>(scales, 0x7FFFFFFF) < 0x7F800000;
    case DType::f16: return largest_bits<std::uint16_t>(scales, 0x7FFF) < 0x7C00;
    case DType::bf16: return largest_bits<std::uint16_t>(scales, 0x7FFF) < 0x7F80;
    default: return largest_bits<std::uint8_t>(scales, 0xFF) < (scales.dtype == DType::e4m3 ? 0x7F : 0xFF);
  }
}

}  // namespace garfish::detail
