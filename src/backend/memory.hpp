#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backend/interface.hpp"
#include "garfish/device.hpp"

namespace garfish::detail {

/// A device's memory, and the order of the work on it.
class Memory : public Interface {
 public:
  /// Uninitialized, and aligned to 256 bytes.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(std::size_t size) const = 0;
  /// In stream order. A GPU copies between any two devices.
  virtual void copy(void* to, const void* from, std::size_t size, Stream stream) const = 0;
  virtual void fill(void* to, std::uint8_t byte, std::size_t size, Stream stream) const = 0;
  virtual void synchronize(Stream stream) const = 0;
};

}  // namespace garfish::detail
