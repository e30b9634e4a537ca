#pragma once

#include "backend/row_pass.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

/// The shared memory that a product leaves free on each multiprocessor, so that a block of a row pass fits
/// beside it. Otherwise that block would keep one of the product's blocks out, which would then have to share
/// another multiprocessor.
inline constexpr int row_pass_shared_bytes = 2048;

/// Loads the kernels for rows of this type onto the current GPU, unless it has them.
void load_row_kernels(const GpuProperties& gpu, DType dtype);

/// Enqueues the pass on the current GPU, with the leanest kernel that can do it.
void launch_row_pass(const GpuProperties& gpu, const RowPass& pass, bool dependent, Stream stream);

}  // namespace garfish::detail::gpu
