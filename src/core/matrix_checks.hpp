#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "garfish/matrix.hpp"

// Each check throws an error that names the matrix by `role`, and allocates nothing when it passes.

namespace garfish::detail {

/// Bytes from the first element to the end of the last.
std::size_t extent_bytes(const ConstMatrix& matrix);
std::span<const std::byte> extent_of(const ConstMatrix& matrix);
bool overlap(std::span<const std::byte> one, std::span<const std::byte> other);
/// Whether their extents do not overlap, or they are separate columns of one buffer.
bool are_apart(const ConstMatrix& one, const ConstMatrix& other);
/// Whether views have one shape, and each element in the same bytes.
bool coincide(const ConstMatrix& one, const ConstMatrix& other);

/// The view is well formed, has this shape and is on this device.
void check_matrix(std::string_view role, const ConstMatrix& matrix, std::int64_t rows, std::int64_t columns,
                  Device device);

/// It holds f32, f16 or bf16.
void check_float(std::string_view role, const ConstMatrix& matrix);

void check_dtype(std::string_view role, const ConstMatrix& matrix, DType dtype);

/// No two of its elements share an address, so it can be written.
void check_distinct_elements(std::string_view role, const ConstMatrix& matrix);

/// It passes `check_matrix`, holds f32, f16 or bf16, and can be written.
void check_float_output(std::string_view role, const ConstMatrix& matrix, std::int64_t rows,
                        std::int64_t columns, Device device);

}  // namespace garfish::detail
