#include "cuda/cublas/library.hpp"

#include <map>
#include <mutex>

namespace garfish::detail::gpu {

const CublasFunctions& cublas() {
  static const CublasFunctions loaded;
  return loaded;
}

bool has_cublas() {
  try {
    cublas();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void check(cublasStatus_t status, std::string_view action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::device,
       "cuBLASLt cannot ", action, ": ", cublas().status_string(status));
}

cublasLtHandle_t cublas_handle(const GpuProperties& gpu) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[gpu.index];
  if (handle == nullptr) check(cublas().create(&handle), "start");
  return handle;
}

}  // namespace garfish::detail::gpu
