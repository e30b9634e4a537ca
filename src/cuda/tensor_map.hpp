#pragma once

#include <cuda.h>

#include <cstddef>
#include <span>

#include "cuda/kernels/params.hpp"

namespace garfish::detail::gpu {

/// Describes matrices to TMA, as bytes.
class TensorMapEncoder {
 public:
  /// Finds the driver's function, so that a call does not have to.
  TensorMapEncoder();

  [[nodiscard]] CUtensorMap activations(const ProductParams& params) const;
  /// A map through which one copy loads `tiles` neighbouring channel tiles, in the order that their readers
  /// take. For experts it spans all of them, and the last starts `last_offset` bytes after the first.
  [[nodiscard]] CUtensorMap row_major_weights(const PackedLayout& layout, const std::byte* packed, int tiles,
                                              std::int64_t last_offset = 0) const;

 private:
  struct Dimension {
    std::int64_t size;
    std::int64_t stride_bytes;
    int box_size;
  };

  /// The first dimension is contiguous.
  [[nodiscard]] CUtensorMap encode(const void* data, std::span<const Dimension> dimensions) const;

  decltype(&cuTensorMapEncodeTiled) encode_ = nullptr;
};

}  // namespace garfish::detail::gpu
