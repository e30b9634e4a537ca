#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/sizes.hpp"
#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

namespace garfish::detail {

/// Makes matrices on one device, and adds their memory to `owners`.
struct MatrixMaker {
  std::vector<std::shared_ptr<const void>>& owners;
  Device device;

  /// Contiguous, and uninitialized.
  [[nodiscard]] Matrix matrix(DType dtype, std::int64_t rows, std::int64_t columns) const {
    const Buffer buffer(static_cast<std::size_t>(ceil_div(rows * columns * bit_width(dtype), 8)), device);
    owners.push_back(buffer.owner());
    return {buffer.data(), dtype, {rows, columns}, device};
  }

  /// Each row is padded to whole 32-bit words.
  [[nodiscard]] Matrix codes(DType dtype, std::int64_t rows, std::int64_t columns) const {
    Matrix padded = matrix(dtype, rows, round_up(columns, 32 / bit_width(dtype)));
    padded.columns = columns;
    return padded;
  }

  /// A row that holds a copy of these host values. Waits for the copy.
  template <class Value>
  [[nodiscard]] Matrix row(DType dtype, const std::vector<Value>& values, Stream stream = nullptr) const {
    const Matrix result = matrix(dtype, 1, std::ssize(values));
    copy(result.data, device, values.data(), Device::cpu(), values.size() * sizeof(Value), stream);
    return result;
  }
};

}  // namespace garfish::detail
