#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

namespace garfish::testing {

using ValueAt = std::function<float(std::int64_t row, std::int64_t column)>;

/// A contiguous matrix with memory of its own, which copies share.
class Tensor {
 public:
  /// Every byte is 0xFF, which makes floats NaN.
  Tensor(DType dtype, std::int64_t rows, std::int64_t columns, Device device = {});
  /// Values are rounded to the type, which may be an integer one.
  Tensor(DType dtype, std::int64_t rows, std::int64_t columns, const ValueAt& value_at, Device device = {});
  static Tensor random(DType dtype, std::int64_t rows, std::int64_t columns, Device device,
                       std::uint64_t seed = 1);

  [[nodiscard]] const Matrix& view() const { return view_; }
  [[nodiscard]] const Buffer& buffer() const { return buffer_; }
  /// Some of the columns, from `first` on.
  [[nodiscard]] Matrix columns(std::int64_t first, std::int64_t count) const;

 private:
  Buffer buffer_;
  Matrix view_;
};

/// The elements of a matrix on any device, row by row.
std::vector<float> values_of(const ConstMatrix& matrix);

std::vector<std::byte> bytes_of(const Buffer& buffer);

/// Sets every byte to 0xFF, and waits.
void poison(const Buffer& buffer);

Buffer poisoned_buffer(std::size_t size, Device device);

}  // namespace garfish::testing
