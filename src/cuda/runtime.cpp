#include "cuda/runtime.hpp"

#include "core/errors.hpp"

namespace garfish::detail::gpu {

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // It is reported here, and must not surface again in a later call.
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::out_of_memory : ErrorCode::device, "cannot ", action,
       ": ", cudaGetErrorString(status));
}

DeviceScope::DeviceScope(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "find the current GPU");
  // Also when it is current already: this binds a new thread to the context, which the driver's calls need.
  check(cudaSetDevice(device_), "select the GPU");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return OwnedStream(stream);
}

int device_count() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    fail(ErrorCode::unavailable, "no NVIDIA driver is installed");
  }
  if (driver / 1000 < CUDART_VERSION / 1000) {
    fail(ErrorCode::unavailable, "the NVIDIA driver supports CUDA ", driver / 1000,
         ", but this build needs CUDA ", CUDART_VERSION / 1000, "; update the driver");
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    fail(ErrorCode::unavailable, cudaGetErrorString(status));
  }
  return count;
}

GpuProperties GpuProperties::of(int index) {
  const int count = device_count();
  if (index >= count) fail(ErrorCode::unavailable, "this machine has ", count, count == 1 ? " GPU" : " GPUs");
  cudaDeviceProp device{};
  check(cudaGetDeviceProperties(&device, index), "query the GPU");
  if (device.major < 8) {
    fail(ErrorCode::unavailable, device.name, " has compute capability ", device.major, ".", device.minor,
         ", and Garfish needs 8.0 (Ampere) or later");
  }
  int memory_khz = 0;
  check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index), "query the GPU");
  return {.index = index,
          .name = device.name,
          .capability = device.major * 10 + device.minor,
          .multiprocessors = device.multiProcessorCount,
          .shared_bytes_per_multiprocessor = static_cast<int>(device.sharedMemPerMultiprocessor),
          .shared_bytes_per_block = static_cast<int>(device.sharedMemPerBlockOptin),
          .memory_bytes = device.totalGlobalMem,
          .peak_bytes_per_us = 2e-3 * memory_khz * device.memoryBusWidth / 8};
}

}  // namespace garfish::detail::gpu
