#include "cuda/runtime.hpp"

#include "core/errors.hpp"

namespace garfish::detail::gpu {

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // It is reported here, and must not surface again in a later call.
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::out_of_memory : ErrorCode::device, "cannot ", action,
       ": ", cudaGetErrorString(status),
       status == cudaErrorUnsupportedPtxVersion
           ? "; this GPU needs a driver that is as new as the nvcc that built Garfish"
           : "");
}

void check(CUresult status, std::string_view action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  GARFISH_DRIVER_FUNCTION(cuGetErrorString)(status, &reason);
  fail(ErrorCode::device, "cannot ", action, ": ", reason != nullptr ? reason : "unknown error");
}

void* driver_function(const char* name) {
  constexpr unsigned signatures_of_cuda_version = 12050;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, signatures_of_cuda_version, cudaEnableDefault),
        "query the driver");
  if (function == nullptr) fail(ErrorCode::unavailable, "the NVIDIA driver lacks ", name, "; update it");
  return function;
}

namespace {

/// The driver's functions for contexts. The CUDA runtime cannot report that a thread has no context: it
/// answers GPU 0, and restoring that device would create a context there.
struct ContextFunctions {
  decltype(&cuCtxGetCurrent) get_current = GARFISH_DRIVER_FUNCTION(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set_current = GARFISH_DRIVER_FUNCTION(cuCtxSetCurrent);
  decltype(&cuCtxGetDevice) get_device = GARFISH_DRIVER_FUNCTION(cuCtxGetDevice);
  decltype(&cuCtxGetDevResource) get_resource = GARFISH_DRIVER_FUNCTION(cuCtxGetDevResource);
};

const ContextFunctions& contexts() {
  static const ContextFunctions functions;
  return functions;
}

}  // namespace

DeviceScope::DeviceScope(int device) {
  CUdevice current = -1;
  contexts().get_current(&previous_);
  // Without a context the second query would fail, which compute-sanitizer counts as an error.
  if (previous_ != nullptr && contexts().get_device(&current) == CUDA_SUCCESS && current == device) return;
  check(cudaSetDevice(device), "select the GPU");
  switched_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only the first call of `contexts` can throw.
DeviceScope::~DeviceScope() {
  if (switched_) contexts().set_current(previous_);
}

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return OwnedStream(stream);
}

bool has_finished(Stream stream) {
  const cudaError_t status = cudaStreamQuery(stream);
  if (status != cudaErrorNotReady) check(status, "finish the work on the GPU");
  return status == cudaSuccess;
}

void release_on(int device, const std::function<void()>& release) {
  try {
    const DeviceScope scope(device);
    release();
  } catch (const Error& error) {
    warn(error.what());
  }
}

void copy_matrix(const ConstMatrix& from, const Matrix& to, Stream stream) {
  const auto bytes = [&](std::int64_t elements) {
    return static_cast<std::size_t>(elements * bit_width(to.dtype) / 8);
  };
  const auto pitch = [&](const ConstMatrix& matrix) {
    return bytes(to.rows == 1 ? to.columns : matrix.row_stride);
  };
  check(cudaMemcpy2DAsync(to.data, pitch(to), from.data, pitch(from), bytes(to.columns), to.rows,
                          cudaMemcpyDefault, stream),
        "copy a matrix");
}

CUcontext current_context() {
  CUcontext context = nullptr;
  contexts().get_current(&context);
  return context;
}

std::optional<int> context_multiprocessors(int device) {
  CUctx_st* const context = current_context();
  CUdevice current = -1;
  CUdevResource resource{};
  if (context == nullptr || contexts().get_device(&current) != CUDA_SUCCESS || current != device ||
      contexts().get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return static_cast<int>(resource.sm.smCount);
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
  constexpr double share_of_peak = 0.94;  // An H100 SXM reads 3.15 of its 3.35 TB/s.
  int memory_khz = 0;
  check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index), "query the GPU");
  return {.index = index,
          .name = device.name,
          .capability = device.major * 10 + device.minor,
          .multiprocessors = device.multiProcessorCount,
          .shared_bytes_per_multiprocessor = static_cast<int>(device.sharedMemPerMultiprocessor),
          .shared_bytes_per_block = static_cast<int>(device.sharedMemPerBlockOptin),
          .memory_bytes = device.totalGlobalMem,
          .bytes_per_us = share_of_peak * 2e-3 * memory_khz * device.memoryBusWidth / 8};
}

GpuProperties GpuProperties::share(int count) const {
  GpuProperties part = *this;
  part.multiprocessors = count;
  part.bytes_per_us = bytes_per_us * count / multiprocessors;
  return part;
}

}  // namespace garfish::detail::gpu
