#include "support/tensor.hpp"

#include "core/elements.hpp"
#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish::testing {
namespace {

bool is_small_integer(DType dtype) {
  return dtype >= DType::uint8 && dtype <= DType::int4;
}

float load_value(const ConstMatrix& matrix, std::int64_t row, std::int64_t column) {
  if (matrix.dtype == DType::int32)
    return static_cast<float>(
        detail::load<std::int32_t>(matrix.data, detail::element_index(matrix, row, column)));
  return is_small_integer(matrix.dtype) ? static_cast<float>(detail::load_integer(matrix, row, column))
                                        : detail::load_float(matrix, row, column);
}

void store_value(std::vector<std::uint8_t>& bytes, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::int32) {
    detail::store(bytes.data(), index, static_cast<std::int32_t>(value));
  } else if (dtype == DType::e2m1) {
    bytes[index / 2] |= static_cast<std::uint8_t>(detail::E2m1::from(value).bits << index % 2 * 4);
  } else if (!is_small_integer(dtype)) {
    detail::store_float(bytes.data(), dtype, index, value);
  } else if (bit_width(dtype) == 8) {
    bytes[index] = static_cast<std::uint8_t>(static_cast<int>(value));
  } else {
    bytes[index / 2] |= static_cast<std::uint8_t>((static_cast<int>(value) & 15) << index % 2 * 4);
  }
}

}  // namespace

Tensor::Tensor(DType dtype, std::int64_t rows, std::int64_t columns, Device device)
    : buffer_(poisoned_buffer((rows * columns * bit_width(dtype) + 7) / 8, device)),
      view_(buffer_.data(), dtype, {rows, columns}, device) {}

Tensor::Tensor(DType dtype, std::int64_t rows, std::int64_t columns, const ValueAt& value_at, Device device)
    : Tensor(dtype, rows, columns, device) {
  std::vector<std::uint8_t> bytes(buffer_.size());
  for (std::int64_t index = 0; index < rows * columns; ++index) {
    store_value(bytes, dtype, index, value_at(index / columns, index % columns));
  }
  copy(buffer_.data(), device, bytes.data(), Device::cpu(), bytes.size());
}

Tensor Tensor::random(DType dtype, std::int64_t rows, std::int64_t columns, Device device,
                      std::uint64_t seed) {
  Tensor tensor(dtype, rows, columns, device);
  fill_random(tensor.view(), 1, seed);
  synchronize(device);
  return tensor;
}

Matrix Tensor::columns(std::int64_t first, std::int64_t count) const {
  Matrix part = view_;
  part.data = buffer_.data() + first * bit_width(view_.dtype) / 8;
  part.columns = count;
  return part;
}

std::vector<float> values_of(const ConstMatrix& matrix) {
  std::vector<std::byte> bytes(detail::extent_bytes(matrix));
  copy(bytes.data(), Device::cpu(), matrix.data, matrix.device, bytes.size());
  ConstMatrix local = matrix;
  local.data = bytes.data();
  std::vector<float> values(matrix.rows * matrix.columns);
  for (std::int64_t index = 0; index < std::ssize(values); ++index) {
    values[index] = load_value(local, index / matrix.columns, index % matrix.columns);
  }
  return values;
}

std::vector<std::byte> bytes_of(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.size());
  copy(bytes.data(), Device::cpu(), buffer.data(), buffer.device(), bytes.size());
  return bytes;
}

void poison(const Buffer& buffer) {
  if (buffer.size() == 0) return;
  detail::backend_of(buffer.device()).memory().fill(buffer.data(), 0xFF, buffer.size(), nullptr);
  synchronize(buffer.device());
}

Buffer poisoned_buffer(std::size_t size, Device device) {
  Buffer buffer(size, device);
  poison(buffer);
  return buffer;
}

}  // namespace garfish::testing
