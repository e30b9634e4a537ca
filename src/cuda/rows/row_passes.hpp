#pragma once

#include "backend/row_pass.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

/// What a product's blocks leave of a multiprocessor's shared memory, so that a block of a row pass fits
/// beside them. Otherwise it would keep one out, which would later join another on some other multiprocessor.
inline constexpr int row_pass_shared_bytes = 2048;

/// Loads the kernels for rows of this type onto the current GPU, unless it has them.
void load_row_kernels(const GpuProperties& gpu, DType dtype);

/// Enqueues the pass on the current GPU, with the leanest kernel that can do it.
void launch_row_pass(const GpuProperties& gpu, const RowPass& pass, bool dependent, Stream stream);

}  // namespace garfish::detail::gpu
