#pragma once

#include <cstdint>

#include "core/elements.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "garfish/matrix.hpp"

// Moves the elements of host matrices of any type about as plain bits.

namespace garfish::detail {

inline std::uint32_t load_field(const ConstMatrix& matrix, std::int64_t row, std::int64_t column) {
  const std::int64_t index = element_index(matrix, row, column);
  switch (bit_width(matrix.dtype)) {
    case 4: return load<std::uint8_t>(matrix.data, index / 2) >> index % 2 * 4 & 15U;
    case 8: return load<std::uint8_t>(matrix.data, index);
    case 16: return load<std::uint16_t>(matrix.data, index);
    default: return load<std::uint32_t>(matrix.data, index);
  }
}

/// Sets each element to `field_at(row, column)`. Rows are contiguous, and begin on whole bytes.
template <class FieldAt>
void store_fields(const Matrix& to, const FieldAt& field_at) {
  constexpr std::int64_t elements_worth_a_thread = 16384;
  const int bits = bit_width(to.dtype);
  start_cpu_threads();
  parallel_for(to.rows, ceil_div(elements_worth_a_thread, to.columns),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t row = begin; row < end; ++row) {
                   for (std::int64_t column = 0; column < to.columns; ++column) {
                     const std::int64_t index = row * to.row_stride + column;
                     std::uint32_t field = field_at(row, column);
                     if (bits == 4 && column % 2 == 1)
                       field = field << 4 | load<std::uint8_t>(to.data, index / 2);
                     if (bits <= 8) store(to.data, index * bits / 8, static_cast<std::uint8_t>(field));
                     if (bits == 16) store(to.data, index, static_cast<std::uint16_t>(field));
                     if (bits == 32) store(to.data, index, field);
                   }
                 }
               });
}

/// Consecutive rows or columns.
struct Interval {
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
};

/// Whether a view can start at this element, which a 4-bit one in the high half of its byte rules out.
constexpr bool starts_a_byte(const ConstMatrix& matrix, std::int64_t row, std::int64_t column) {
  return element_index(matrix, row, column) * bit_width(matrix.dtype) % 8 == 0;
}

/// A view of a block whose first element starts a byte.
template <class Void>
MatrixView<Void> block_of(MatrixView<Void> matrix, Interval rows, Interval columns) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  matrix.data = static_cast<Byte*>(matrix.data) +
                element_index(matrix, rows.begin, columns.begin) * bit_width(matrix.dtype) / 8;
  matrix.rows = rows.size();
  matrix.columns = columns.size();
  return matrix;
}

}  // namespace garfish::detail
