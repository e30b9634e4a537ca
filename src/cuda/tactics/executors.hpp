#pragma once

#include "backend/backend.hpp"
#include "cuda/cublas_lt.hpp"
#include "cuda/runtime.hpp"

// The tactics of a layer on the current GPU. The properties and cuBLASLt outlive them.

namespace garfish::detail::gpu {

Executors hopper_executors(const GpuProperties& gpu, const PackedLayout& layout);

/// Without cuBLASLt, the decode kernel takes any number of tokens.
Executors portable_executors(const GpuProperties& gpu, const PackedLayout& layout, const CublasLt* cublas);

}  // namespace garfish::detail::gpu
