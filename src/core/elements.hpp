#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/float16.hpp"
#include "core/float8.hpp"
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

/// Whether activations of this type have been rounded already.
constexpr bool is_rounded(DType dtype) {
  return dtype == DType::e4m3 || dtype == DType::e2m1;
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

/// The bits of a 4-bit or 8-bit element.
GARFISH_HOST_DEVICE std::uint8_t load_bits(const void* base, DType dtype, std::int64_t index) {
  if (bit_width(dtype) == 8) return load<std::uint8_t>(base, index);
  return load<std::uint8_t>(base, index >> 1) >> (index & 1) * 4 & 15;
}

/// For floating-point types of any width.
GARFISH_HOST_DEVICE float load_float(const void* base, DType dtype, std::int64_t index) {
  if (dtype == DType::f16) return load<Half>(base, index).to_float();
  if (dtype == DType::bf16) return load<BFloat16>(base, index).to_float();
  if (dtype == DType::f32) return load<float>(base, index);
  const std::uint8_t bits = load_bits(base, dtype, index);
  if (dtype == DType::e4m3) return E4m3{bits}.to_float();
  return dtype == DType::e2m1 ? E2m1{bits}.to_float() : E8m0{bits}.to_float();
}

/// For floating-point types of 8 bits or more.
GARFISH_HOST_DEVICE void store_float(void* base, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::f16) {
    store(base, index, Half::from(value));
  } else if (dtype == DType::bf16) {
    store(base, index, BFloat16::from(value));
  } else if (dtype == DType::f32) {
    store(base, index, value);
  } else {
    store(base, index, dtype == DType::e4m3 ? E4m3::from(value).bits : E8m0::from(value).bits);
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

/// For integers of 4 or 8 bits. Other types of those widths give their bits.
GARFISH_HOST_DEVICE int load_integer(const ConstMatrix& matrix, std::int64_t row, std::int64_t column) {
  const int field = load_bits(matrix.data, matrix.dtype, element_index(matrix, row, column));
  const int sign_bit = bit_width(matrix.dtype) == 8 ? 128 : 8;
  return is_signed_integer(matrix.dtype) ? (field ^ sign_bit) - sign_bit : field;
}

}  // namespace garfish::detail
