#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

/// Throws unless the status is success. `action` completes "cannot ...".
void check(cudaError_t status, std::string_view action);
void check(CUresult status, std::string_view action);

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
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

/// A stream that does not synchronize with the default one.
OwnedStream make_stream();

/// Whether the stream's work is done. Throws if any of it failed.
bool has_finished(Stream stream);

/// In host memory that every GPU reads and writes at the same address.
template <class Value>
using Pinned = Owned<Value*, cudaFreeHost>;

template <class Value>
Pinned<Value> make_pinned() {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, sizeof(Value), cudaHostAllocPortable | cudaHostAllocMapped), "pin memory");
  return Pinned<Value>(new (memory) Value{});
}

/// Frees something with its GPU current. If the GPU is lost or the process is ending, it warns and does not
/// throw.
void release_on(int device, const std::function<void()>& release);

/// Between matrices of one shape and type, whose rows are contiguous.
void copy_matrix(const ConstMatrix& from, const Matrix& to, Stream stream);

CUcontext current_context();

/// How many multiprocessors this thread's context has, if it is of that GPU. A green context has only some.
std::optional<int> context_multiprocessors(int device);

struct GpuProperties {
  int index = 0;
  std::string name;
  int capability = 0;  ///< 90 for Hopper.
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int shared_bytes_per_block = 0;
  std::size_t memory_bytes = 0;
  double bytes_per_us = 0;  ///< The DRAM bandwidth that plain reads reach.

  /// Throws, with the reason, if there is no such GPU or it is too old.
  static GpuProperties of(int index);
  [[nodiscard]] bool is_hopper() const { return capability == 90; }

  /// The properties of a partition with `count` multiprocessors. It gets its share of the bandwidth, as it
  /// would while the rest are busy too.
  [[nodiscard]] GpuProperties share(int count) const;
};

/// Throws, with the reason, if there is no driver or no GPU.
int device_count();

}  // namespace garfish::detail::gpu
