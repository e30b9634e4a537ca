#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"

namespace garfish {

struct Weights;

/// The orders in which other libraries keep the N·K integer codes of a layer; docs/raw-layouts.md has each
/// one's formula and the sizes that it takes. The bytes do not record their layout.
enum class RawLayout : std::int32_t {
  row_major = 0,  ///< TensorRT-LLM's before preprocessing: signed, [K,N].
  plain = 1,      ///< TensorRT-LLM's for sm100: signed, [N,K].
  sm80 = 2,       ///< TensorRT-LLM's for Ampere, Ada and sm120, with 16-bit activations.
  sm90 = 3,       ///< TensorRT-LLM's for Hopper, with 16-bit activations.
  sm80_w4a8 = 4,  ///< The same two with FP8 activations. 4 bits only.
  sm90_w4a8 = 5,
  wi4a16 = 6,  ///< As `quantize_wi4a16` writes them. 4 bits only.
};

// In both calls `codes` is [N,K] of int4, uint4, int8 or uint8, as `Weights::codes` is, and an unsigned code
// stands for itself less the middle of its range. `raw` has exactly the bytes that N·K such codes fill, on
// the same device and apart from them. The calls only enqueue work, so a graph can capture them.

/// `codes` may have any strides.
GARFISH_API void to_raw_layout(const ConstMatrix& codes, RawLayout layout, std::span<std::byte> raw,
                               Stream stream = nullptr);

/// `codes` is contiguous, or the transposed view of a contiguous matrix.
GARFISH_API void from_raw_layout(std::span<const std::byte> raw, RawLayout layout, const Matrix& codes,
                                 Stream stream = nullptr);

/// `pack` for weights whose `codes` view raw bytes, as a contiguous [N,K] matrix. It gives what
/// `from_raw_layout` and then `pack` would, with no copy between them. `packed` is on the weights' device.
/// This is for packing before every call: on Hopper it overlaps the kernels before and after it, as
/// `Linear::forward` does, so wait for it before a settled layer uses the buffer.
GARFISH_API void pack_raw(const Weights& weights, RawLayout layout, DType activation_dtype,
                          std::span<std::byte> packed, Stream stream = nullptr);

/// Reads NVFP4's scales, [N,G] of e4m3, from tiles of 128 rows by 4 columns, as Blackwell takes them. `raw`
/// is exactly those tiles, on the same device. It too only enqueues work.
GARFISH_API void from_swizzled_scales(std::span<const std::byte> raw, const Matrix& scales,
                                      Stream stream = nullptr);

}  // namespace garfish
