#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

namespace garfish::testing {

/// Memory for one operand at a time, which shows whether anything was written beside it.
class GuardedMemory {
 public:
  explicit GuardedMemory(Device device) : device_(device) {}

  /// Gives `shape` memory that starts `offset` bytes past a multiple of 256. Every byte in it and around it
  /// is 0xFF, in the order of the default stream.
  Matrix place(const Matrix& shape, std::size_t offset);
  std::span<std::byte> place(std::size_t size, std::size_t offset);

  /// Whether all is still 0xFF before the operand, after it and between its rows, which must be contiguous.
  [[nodiscard]] bool guards_are_intact() const;

 private:
  [[nodiscard]] bool is_intact_between_rows() const;

  Device device_;
  Buffer memory_;
  Matrix operand_;
};

}  // namespace garfish::testing
