#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "files/file.hpp"

namespace garfish::detail {

std::int64_t total_bytes(const std::vector<TensorHeader>& tensors);

/// Lays out a safetensors file, and then takes its tensors in any order. The file must outlive it.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const File& file, std::vector<TensorHeader> tensors);

  void write(std::string_view name, std::span<const std::byte> bytes);
  /// From a contiguous matrix of the tensor's type, on the host.
  void write(std::string_view name, const ConstMatrix& values);
  /// Stores one of the equal slices of a stack. Each must come once.
  void write_slice(std::string_view name, std::int64_t index, std::span<const std::byte> bytes);
  /// Stores a tensor of another file under the same name.
  void copy(const StoredTensor& tensor);

  /// Throws if a tensor has not been written.
  void check_complete() const;

 private:
  struct Declaration {
    std::string type;
    std::int64_t offset = 0;
    std::int64_t size = 0;
    std::int64_t sliced_bytes = 0;
    bool written = false;
  };

  /// Throws unless the tensor was declared.
  Declaration& declaration(std::string_view name);
  /// Throws unless the tensor was declared with this size.
  Declaration& declaration(std::string_view name, std::int64_t size);

  const File* file_;
  std::int64_t data_start_ = 0;
  std::map<std::string, Declaration, std::less<>> declarations_;
};

}  // namespace garfish::detail
