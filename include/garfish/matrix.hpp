#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <type_traits>

#include "garfish/device.hpp"
#include "garfish/export.h"

namespace garfish {

/// Element types. Two 4-bit elements share a byte, the one with the even index in the low half.
enum class DType : std::int32_t {
  f32 = 0,
  f16 = 1,
  bf16 = 2,
  uint8 = 3,
  int8 = 4,
  uint4 = 5,
  int4 = 6,
  e4m3 = 7,  ///< FP8: up to 448, with a NaN and no infinity.
  e2m1 = 8,  ///< FP4: 0, 0.5, 1, 1.5, 2, 3, 4 or 6, and a sign.
  e8m0 = 9,  ///< 2^(byte - 127), and NaN for 255.
  int32 = 10,
  int64 = 11,  ///< Only for the ids of experts.
};

constexpr int bit_width(DType dtype) {
  switch (dtype) {
    case DType::int64: return 64;
    case DType::f32:
    case DType::int32: return 32;
    case DType::f16:
    case DType::bf16: return 16;
    case DType::uint8:
    case DType::int8:
    case DType::e4m3:
    case DType::e8m0: return 8;
    case DType::uint4:
    case DType::int4:
    case DType::e2m1: return 4;
  }
  return 0;
}

/// The enumerator's own spelling, such as "bf16".
GARFISH_API std::string_view name(DType dtype);

namespace detail {
GARFISH_API std::int64_t count_rows(std::span<const std::int64_t> shape);
/// The byte offset of row or column `first`, where there are `size` of them, `stride` elements apart. Throws
/// unless `count` of them exist from there on.
GARFISH_API std::int64_t range_offset(std::int64_t first, std::int64_t count, std::int64_t size,
                                      std::int64_t stride, DType dtype);
}  // namespace detail

/// A view of a matrix in someone else's memory. Strides count elements and are never negative.
template <class Void>
struct MatrixView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  constexpr MatrixView() = default;

  /// Views a contiguous tensor. Its last dimension gives the columns, and all others together the rows.
  MatrixView(Void* elements, DType type, std::span<const std::int64_t> shape, Device location = {})
      : data(elements),
        dtype(type),
        device(location),
        rows(detail::count_rows(shape)),
        columns(shape.back()),
        row_stride(columns) {}

  MatrixView(Void* elements, DType type, std::initializer_list<std::int64_t> shape, Device location = {})
      : MatrixView(elements, type, std::span(shape.begin(), shape.size()), location) {}

  /// A writable view is also a readable one.
  template <class Mutable>
    requires(std::is_const_v<Void> && !std::is_const_v<Mutable>)
  constexpr MatrixView(const MatrixView<Mutable>& other)
      : data(other.data),
        dtype(other.dtype),
        device(other.device),
        rows(other.rows),
        columns(other.columns),
        row_stride(other.row_stride),
        column_stride(other.column_stride) {}

  [[nodiscard]] constexpr MatrixView with_row_stride(std::int64_t stride) const {
    MatrixView view = *this;
    view.row_stride = stride;
    return view;
  }

  /// `count` of the rows, from `first` on. Throws if it lacks them, or if they begin inside a byte.
  [[nodiscard]] MatrixView row_range(std::int64_t first, std::int64_t count) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
    MatrixView view = *this;
    view.data = static_cast<Byte*>(data) + detail::range_offset(first, count, rows, row_stride, dtype);
    view.rows = count;
    return view;
  }

  /// The same for columns.
  [[nodiscard]] MatrixView column_range(std::int64_t first, std::int64_t count) const {
    return transposed().row_range(first, count).transposed();
  }

  [[nodiscard]] constexpr MatrixView transposed() const {
    MatrixView view = *this;
    view.rows = columns;
    view.columns = rows;
    view.row_stride = column_stride;
    view.column_stride = row_stride;
    return view;
  }
};

using Matrix = MatrixView<void>;
using ConstMatrix = MatrixView<const void>;

/// Copies between matrices of one shape on one device, in stream order. Both hold f32, f16 or bf16; values
/// are rounded to nearest, ties to even. They are apart, or have each element in the same bytes.
GARFISH_API void convert(const ConstMatrix& from, const Matrix& to, Stream stream = nullptr);

}  // namespace garfish
