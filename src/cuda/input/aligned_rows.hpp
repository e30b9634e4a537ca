#pragma once

#include <cstddef>
#include <cstdint>

#include "garfish/device.hpp"
#include "garfish/matrix.hpp"

// The copy engine and cuBLASLt need rows that are contiguous and aligned to 16 bytes. Other matrices pass
// through a copy in the workspace.

namespace garfish::detail::gpu {

bool has_aligned_rows(const ConstMatrix& matrix);

/// The least row stride that keeps rows aligned.
std::int64_t aligned_stride(DType dtype, std::int64_t columns);
/// Bytes for such a matrix, rounded up so that what follows it in a workspace is aligned too.
std::size_t aligned_copy_size(DType dtype, std::int64_t rows, std::int64_t columns);
/// A view of room for a copy of `matrix`.
Matrix aligned_copy_at(std::byte* address, const ConstMatrix& matrix);

/// Loads the kernel of `copy_rows` onto the current GPU.
void load_row_copy();
/// Enqueues a copy, with each column times its factor unless those are null. The rows of `to` are contiguous.
void copy_rows(ConstMatrix from, const float* factors, Matrix to, Stream stream);

}  // namespace garfish::detail::gpu
