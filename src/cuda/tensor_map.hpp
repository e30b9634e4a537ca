#pragma once

#include <cuda.h>

#include <cstddef>
#include <span>

#include "cuda/kernels/params.hpp"

namespace garfish::detail::gpu {

/// Describes matrices of 16-bit numbers to TMA.
class TensorMapEncoder {
 public:
  /// Finds the driver's function, so that a call does not have to.
  TensorMapEncoder();

  [[nodiscard]] CUtensorMap activations(const Activations& x, int box_tokens) const;
  /// One copy through this map is a tile, as the dense `TileReader` takes it.
  [[nodiscard]] CUtensorMap dense_weights(const PackedLayout& layout, const std::byte* packed) const;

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
