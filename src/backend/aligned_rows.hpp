#pragma once

#include <cstddef>
#include <cstdint>

#include "garfish/matrix.hpp"

// TMA and cuBLASLt need rows that are contiguous and aligned to 16 bytes. Other matrices pass through a copy
// in the workspace.

namespace garfish::detail {

inline constexpr std::size_t workspace_alignment = 256;

bool has_aligned_rows(const ConstMatrix& matrix);

/// The least row stride that keeps rows aligned.
std::int64_t aligned_stride(DType dtype, std::int64_t columns);
/// Bytes for such a matrix, rounded up so that what follows it in a workspace is aligned too.
std::size_t aligned_matrix_size(DType dtype, std::int64_t rows, std::int64_t columns);
/// A view of such a matrix.
Matrix aligned_matrix_at(std::byte* address, DType dtype, std::int64_t rows, std::int64_t columns,
                         Device device);

}  // namespace garfish::detail
