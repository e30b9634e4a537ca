#pragma once

#include <cstddef>
#include <cstdint>

#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

namespace garfish::cli {

/// A contiguous matrix of f32, f16 or bf16, with its memory.
struct OwnedMatrix {
  OwnedMatrix(DType dtype, std::int64_t rows, std::int64_t columns, Device device = {})
      : memory(static_cast<std::size_t>(rows * columns * bit_width(dtype) / 8), device),
        view(memory.data(), dtype, {rows, columns}, device) {}

  /// A matrix of the host, rounded to `dtype` and put on `device`.
  static OwnedMatrix converted(const ConstMatrix& from, DType dtype, Device device = {}) {
    OwnedMatrix on_host(dtype, from.rows, from.columns);
    convert(from, on_host.view);
    if (!device.is_cuda()) return on_host;
    OwnedMatrix result(dtype, from.rows, from.columns, device);
    copy(result.memory.data(), device, on_host.memory.data(), Device::cpu(), result.memory.size());
    return result;
  }

  Buffer memory;
  Matrix view;
};

}  // namespace garfish::cli
