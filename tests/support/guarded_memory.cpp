#include "support/guarded_memory.hpp"

#include <bit>
#include <string>
#include <string_view>

#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"

namespace garfish::testing {
namespace {

constexpr std::size_t guard_bytes = 1024;

std::string download(const void* data, std::size_t size, Device device) {
  std::string bytes(size, '\0');
  copy(bytes.data(), Device::cpu(), data, device, size);
  return bytes;
}

bool is_intact(std::string_view bytes) {
  return bytes == std::string(bytes.size(), '\xFF');
}

}  // namespace

Matrix GuardedMemory::place(const Matrix& shape, std::size_t offset) {
  const std::size_t size = offset + detail::extent_bytes(shape) + 2 * guard_bytes;
  if (memory_.size() < size) memory_ = Buffer(std::bit_ceil(size), device_);
  detail::backend_of(device_).memory().fill(memory_.data(), 0xFF, size, nullptr);
  operand_ = shape;
  operand_.data = memory_.data() + guard_bytes + offset;
  operand_.device = device_;
  return operand_;
}

std::span<std::byte> GuardedMemory::place(std::size_t size, std::size_t offset) {
  const Matrix row = place({nullptr, DType::uint8, {static_cast<std::int64_t>(size)}}, offset);
  return {static_cast<std::byte*>(row.data), size};
}

bool GuardedMemory::guards_are_intact() const {
  const auto* first = static_cast<const std::byte*>(operand_.data);
  return is_intact(download(first - guard_bytes, guard_bytes, device_)) &&
         is_intact(download(first + detail::extent_bytes(operand_), guard_bytes, device_)) &&
         is_intact_between_rows();
}

bool GuardedMemory::is_intact_between_rows() const {
  if (operand_.row_stride == operand_.columns) return true;
  const std::size_t row_bytes = operand_.columns * bit_width(operand_.dtype) / 8;
  const std::size_t stride_bytes = operand_.row_stride * bit_width(operand_.dtype) / 8;
  const std::string bytes = download(operand_.data, detail::extent_bytes(operand_), device_);
  for (std::size_t gap = row_bytes; gap < bytes.size(); gap += stride_bytes) {
    if (!is_intact(std::string_view(bytes).substr(gap, stride_bytes - row_bytes))) return false;
  }
  return true;
}

}  // namespace garfish::testing
