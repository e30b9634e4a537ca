#pragma once

#include <cublasLt.h>

#include <string_view>

#include "core/errors.hpp"
#include "cuda/runtime.hpp"
#include "cuda/shared_library.hpp"

namespace garfish::detail::gpu {

// NOLINTBEGIN(bugprone-macro-parentheses): it declares the member.
#define GARFISH_CUBLAS(member, function) \
  decltype(&(function)) member = library.find<decltype(function)>(#function)
// NOLINTEND(bugprone-macro-parentheses)

/// The `_internal` functions are what the header's own inline wrappers call, to fill a descriptor in place.
struct CublasFunctions {
  SharedLibrary library{concat("libcublasLt.so.", CUBLAS_VER_MAJOR).c_str()};
  GARFISH_CUBLAS(version, cublasLtGetVersion);
  GARFISH_CUBLAS(status_string, cublasLtGetStatusString);
  GARFISH_CUBLAS(create, cublasLtCreate);
  GARFISH_CUBLAS(init_operation, cublasLtMatmulDescInit_internal);
  GARFISH_CUBLAS(set_operation, cublasLtMatmulDescSetAttribute);
  GARFISH_CUBLAS(init_layout, cublasLtMatrixLayoutInit_internal);
  GARFISH_CUBLAS(init_preference, cublasLtMatmulPreferenceInit_internal);
  GARFISH_CUBLAS(set_preference, cublasLtMatmulPreferenceSetAttribute);
  GARFISH_CUBLAS(heuristic, cublasLtMatmulAlgoGetHeuristic);
  GARFISH_CUBLAS(algorithm_ids, cublasLtMatmulAlgoGetIds);
  GARFISH_CUBLAS(init_algorithm, cublasLtMatmulAlgoInit);
  GARFISH_CUBLAS(get_capability, cublasLtMatmulAlgoCapGetAttribute);
  GARFISH_CUBLAS(get_setting, cublasLtMatmulAlgoConfigGetAttribute);
  GARFISH_CUBLAS(set_setting, cublasLtMatmulAlgoConfigSetAttribute);
  GARFISH_CUBLAS(check_algorithm, cublasLtMatmulAlgoCheck);
  GARFISH_CUBLAS(matmul, cublasLtMatmul);
};

#undef GARFISH_CUBLAS

/// Throws `ErrorCode::unavailable` if the library cannot be loaded.
const CublasFunctions& cublas();

bool has_cublas();

/// Throws unless the status is success. `action` completes "cuBLASLt cannot ...".
void check(cublasStatus_t status, std::string_view action);

/// A handle for the current GPU. It lasts as long as the process, and any thread may use it.
cublasLtHandle_t cublas_handle(const GpuProperties& gpu);

}  // namespace garfish::detail::gpu
