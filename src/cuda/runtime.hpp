#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

namespace garfish::detail::gpu {

/// Throws unless the status is success. `action` completes "cannot ...".
void check(cudaError_t status, std::string_view action);

/// A function of the driver, which the library does not link. Throws if the driver lacks it.
void* driver_function(const char* name);

#define GARFISH_DRIVER_FUNCTION(name) \
  reinterpret_cast<decltype(&(name))>(::garfish::detail::gpu::driver_function(#name))

/// Makes a GPU current for a scope, unless it is already, and leaves the thread's context as it was.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

template <auto Destroy>
struct HandleDeleter {
  template <class Handle>
  void operator()(Handle handle) const {
    Destroy(handle);
  }
};

/// Owns a handle of CUDA's.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, HandleDeleter<Destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;

/// A stream that does not synchronize with the default one.
OwnedStream make_stream();

struct GpuProperties {
  int index = 0;
  std::string name;
  int capability = 0;  ///< 90 for Hopper.
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int shared_bytes_per_block = 0;
  std::size_t memory_bytes = 0;
  double bytes_per_us = 0;  ///< What plain reads reach.

  /// Throws, with the reason, if there is no such GPU or it is too old.
  static GpuProperties of(int index);
};

/// Throws, with the reason, if there is no driver or no GPU.
int device_count();

}  // namespace garfish::detail::gpu
