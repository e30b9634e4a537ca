#pragma once

#include <cstdint>
#include <memory>

#include "checkpoint/safetensors.hpp"

// Parts and rearrangements of a stored tensor, which read like tensors of their own. Making one reads
// nothing. Elements must fill whole bytes.

namespace garfish::detail {

/// What a contiguous tensor holds at this index of its first dimension.
StoredTensor slice_of(const StoredTensor& stack, std::int64_t index);

/// `count` indices of the first dimension, `step` apart. There are one or two dimensions.
StoredTensor rows_of(StoredTensor tensor, std::int64_t first, std::int64_t count, std::int64_t step);

/// There are two dimensions.
StoredTensor transposed(StoredTensor matrix);

/// Maps a strided view where it lies, from its first element to its last.
std::shared_ptr<const std::byte> map_extent(const StoredTensor& view);

/// A contiguous copy of a strided view.
std::shared_ptr<const std::byte> gather(const StoredTensor& view);

}  // namespace garfish::detail
