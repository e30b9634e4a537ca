#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/float16.hpp"
#include "core/host_device.hpp"
#include "garfish/matrix.hpp"

// Reads and writes single elements of any matrix, on host or device. Plain rather than fast.

namespace garfish::detail {

constexpr bool is_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

/// For f32, f16 and bf16.
constexpr int byte_width(DType dtype) {
  return dtype == DType::f32 ? 4 : 2;
}

constexpr bool is_signed_integer(DType dtype) {
  return dtype == DType::int4 || dtype == DType::int8;
}

/// Host memory may be a mapped file, whose tensors need not be aligned. Device memory is checked to be.
template <class Value>
GARFISH_HOST_DEVICE Value load(const void* base, std::int64_t index = 0) {
#ifdef __CUDA_ARCH__
  return static_cast<const Value*>(base)[index];
#else
  Value value;
  std::memcpy(&value, static_cast<const std::byte*>(base) + index * std::int64_t{sizeof value}, sizeof value);
  return value;
#endif
}

template <class Value>
GARFISH_HOST_DEVICE void store(void* base, std::int64_t index, Value value) {
#ifdef __CUDA_ARCH__
  static_cast<Value*>(base)[index] = value;
#else
  std::memcpy(static_cast<std::byte*>(base) + index * std::int64_t{sizeof value}, &value, sizeof value);
#endif
}

GARFISH_HOST_DEVICE float load_float(const void* base, DType dtype, std::int64_t index) {
  if (dtype == DType::f16) return load<Half>(base, index).to_float();
  if (dtype == DType::bf16) return load<BFloat16>(base, index).to_float();
  return load<float>(base, index);
}

GARFISH_HOST_DEVICE void store_float(void* base, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::f16) {
    store(base, index, Half::from(value));
  } else if (dtype == DType::bf16) {
    store(base, index, BFloat16::from(value));
  } else {
    store(base, index, value);
  }
}

template <class Void>
constexpr std::int64_t element_index(const MatrixView<Void>& matrix, std::int64_t row, std::int64_t column) {
  return row * matrix.row_stride + column * matrix.column_stride;
}

GARFISH_HOST_DEVICE float load_float(const ConstMatrix& matrix, std::int64_t row, std::int64_t column) {
  return load_float(matrix.data, matrix.dtype, element_index(matrix, row, column));
}

GARFISH_HOST_DEVICE void store_float(const Matrix& matrix, std::int64_t row, std::int64_t column,
                                     float value) {
  store_float(matrix.data, matrix.dtype, element_index(matrix, row, column), value);
}

GARFISH_HOST_DEVICE int load_integer(const ConstMatrix& matrix, std::int64_t row, std::int64_t column) {
  const std::int64_t index = element_index(matrix, row, column);
  const bool nibbles = bit_width(matrix.dtype) == 4;
  const int field = nibbles ? load<std::uint8_t>(matrix.data, index >> 1) >> (index & 1) * 4 & 15
                            : load<std::uint8_t>(matrix.data, index);
  const int sign_bit = nibbles ? 8 : 128;
  return is_signed_integer(matrix.dtype) ? (field ^ sign_bit) - sign_bit : field;
}

}  // namespace garfish::detail
