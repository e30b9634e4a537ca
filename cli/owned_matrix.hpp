#pragma once

#include <cstddef>
#include <cstdint>

#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

namespace garfish::cli {

/// A contiguous matrix with its memory.
struct OwnedMatrix {
  OwnedMatrix(DType dtype, std::int64_t rows, std::int64_t columns, Device device = {})
      : memory(static_cast<std::size_t>(rows * columns * bit_width(dtype) / 8), device),
        view(memory.data(), dtype, {rows, columns}, device) {}

  /// A contiguous matrix of any device, put on `device`.
  static OwnedMatrix copied(const ConstMatrix& from, Device device) {
    OwnedMatrix result(from.dtype, from.rows, from.columns, device);
    copy(result.memory.data(), device, from.data, from.device, result.memory.size());
    return result;
  }

  /// A matrix of the host, rounded to `dtype` and put on `device`.
  static OwnedMatrix converted(const ConstMatrix& from, DType dtype, Device device = {}) {
    const OwnedMatrix on_host(dtype, from.rows, from.columns);
    convert(from, on_host.view);
    return device.is_cuda() ? copied(on_host.view, device) : on_host;
  }

  Buffer memory;
  Matrix view;
};

}  // namespace garfish::cli
