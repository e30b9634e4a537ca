#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "garfish/export.h"

struct CUstream_st;

namespace garfish {

/// The same type as `cudaStream_t`. The CPU ignores it and finishes before returning.
using Stream = CUstream_st*;

/// The CPU, or one CUDA GPU.
class GARFISH_API Device {
 public:
  constexpr Device() = default;
  static constexpr Device cpu() { return {}; }
  static Device cuda(int index = 0);
  /// Reads "cpu", "cuda" or "cuda:INDEX".
  static Device parse(std::string_view name);
  /// The first usable GPU, or else the CPU.
  static Device preferred();

  [[nodiscard]] constexpr bool is_cuda() const { return cuda_index_ >= 0; }
  /// CUDA's number for the GPU; -1 for the CPU.
  [[nodiscard]] constexpr int index() const { return cuda_index_; }
  /// "cpu" or "cuda:INDEX".
  [[nodiscard]] std::string name() const;
  /// The hardware in words, such as "NVIDIA H100 80GB HBM3". Throws if the device is unusable.
  [[nodiscard]] std::string description() const;

  friend constexpr bool operator==(Device, Device) = default;

 private:
  int cuda_index_ = -1;
};

/// Uninitialized memory on a device, aligned to 256 bytes. Copies share it; the last one frees it.
class GARFISH_API Buffer {
 public:
  Buffer() = default;
  Buffer(std::size_t size, Device device);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data(), size_}; }
  /// A handle that keeps the memory alive, as `Weights::owners` takes.
  [[nodiscard]] std::shared_ptr<const void> owner() const { return memory_; }

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t size_ = 0;
  Device device_;
};

/// Copies `size` bytes after the work already on `stream`, and waits for the copy.
GARFISH_API void copy(void* to, Device to_device, const void* from, Device from_device, std::size_t size,
                      Stream stream = nullptr);

/// Waits for the work on `stream`, and throws if any of it failed.
GARFISH_API void synchronize(Device device, Stream stream = nullptr);

/// Sets how many threads CPU work uses, the caller included. 0, the default, is one per available core.
GARFISH_API void set_cpu_threads(int count);
GARFISH_API int cpu_threads();

/// A back end, driver, GPU or library that Garfish can use.
struct Component {
  std::string name;
  bool available = false;
  std::string detail;  ///< Its version or description, or the reason why it is missing.
};

/// What this build finds on this machine.
GARFISH_API std::vector<Component> components();

/// "MAJOR.MINOR.PATCH".
GARFISH_API const char* version();

}  // namespace garfish
