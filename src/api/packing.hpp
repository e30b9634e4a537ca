#pragma once

#include <cstddef>
#include <span>

#include "garfish/weights.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// Throws unless `packed` is large enough and aligned.
void check_packed_buffer(const PackedLayout& layout, std::span<const std::byte> packed);

/// The inverse of `pack`, into new memory on the same device. Waits for the result.
Weights unpack(const PackedLayout& layout, const std::byte* packed, Device device, Stream stream);

}  // namespace garfish::detail
