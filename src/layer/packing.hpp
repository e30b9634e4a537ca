#pragma once

#include <cstddef>
#include <span>

#include "garfish/weights.hpp"
#include "weights/layout.hpp"

namespace garfish::detail {

/// Throws unless `packed` is large enough and aligned.
void check_packed_buffer(std::int64_t needed, std::span<const std::byte> packed);

/// `check_group_values` for weights on a GPU, which `pack` cannot wait to look at.
void check_device_group_values(const Weights& weights);

/// The inverse of `pack`, into new memory on the same device. Waits for the result.
Weights unpack(const PackedLayout& layout, const std::byte* packed, Device device, Stream stream);

}  // namespace garfish::detail
