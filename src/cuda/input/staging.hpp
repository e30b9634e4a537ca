#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/input_rounding.hpp"
#include "garfish/device.hpp"
#include "weights/layout.hpp"

// The kernel of the input stage, as the host sees it.

namespace garfish::detail::gpu {

enum class StagedType {
  wide,  ///< The activation type. Rounded activations are their levels, times their share of the token's
         ///< scale.
  fp8,
  /// Each 16 in the order 0, 8, 1, 9, 2, 10 and so on, in which masks take codes from a word of `Int4`.
  interleaved_fp8,
};

/// Staged rows are padded with zeros to a multiple of this.
inline constexpr int staged_multiple = 16;

struct Staging {
  ConstMatrix x;
  GivenScales given_scales;
  const float* pre_scale;     ///< Or null.
  const std::int32_t* order;  ///< Or null.
  const LayerConstants* constants;
  InputRounding rounding;
  bool settled;

  StagedType type;
  int positions;  ///< Of a staged row, with its padding.
  std::byte* staged;
  float* token_scales;  ///< Or null.
  float* group_scales;  ///< [input tile][token], or null.
  std::int64_t group_stride;
};

/// What a product's blocks leave of a multiprocessor's shared memory, so that a block of the stage fits
/// beside them. Otherwise it would keep one out, which would later join another on some other multiprocessor.
inline constexpr int staging_shared_bytes = 2048;

/// Loads the kernels for this activation type onto the current GPU.
void load_staging(DType activation_dtype);

void launch_staging(Staging staging, DType activation_dtype, int multiprocessors, bool dependent,
                    Stream stream);

}  // namespace garfish::detail::gpu
