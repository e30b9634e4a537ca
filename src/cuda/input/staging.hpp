#pragma once

#include <cstddef>
#include <cstdint>

#include "core/elements.hpp"
#include "cuda/input/aligned_rows.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/device.hpp"
#include "weights/layout.hpp"

// The kernels of the input stage, as the host sees them.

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
  DType activation_dtype;
  int positions;  ///< Of a staged row, with its padding.
  std::byte* staged;
  float* token_scales;  ///< Or null.
  float* group_scales;  ///< [input tile][token], or null.
  std::int64_t group_stride;
};

/// What a product's blocks leave of a multiprocessor's shared memory, so that a block of the stage fits
/// beside them. Otherwise it would keep one out, which would later join another on some other multiprocessor.
inline constexpr int staging_shared_bytes = 2048;
/// So many threads with 32 registers each are what two blocks of a product leave room for.
inline constexpr int least_staging_threads = 128;
inline constexpr int most_staging_threads = 1024;
inline constexpr int most_shared_row_bytes = 64 << 10;
/// The 16-bit activations of one load.
inline constexpr int run_length = 8;

/// With so few, a product is short enough that the blocks of the stage must fit beside its own.
inline bool has_few_tokens(const ConstMatrix& x, int multiprocessors) {
  return x.rows * 4 <= multiprocessors;
}

inline bool has_whole_runs(const ConstMatrix& x) {
  return !is_rounded(x.dtype) && has_aligned_rows(x) && x.columns % run_length == 0;
}

// A product waits for the whole of its stage, so every instruction there adds to the call. Hopper therefore
// has lean kernels for the two commonest jobs, which give the same bits as the general one. Each `load_`
// function loads kernels onto the current GPU.

void load_staging(DType activation_dtype);
void launch_staging(Staging staging, int multiprocessors, bool dependent, Stream stream);

void load_reordering();
[[nodiscard]] bool suits_reordering(const Staging& staging);
void launch_reordering(Staging staging, int multiprocessors, bool dependent, Stream stream);

void load_token_rounding(DType activation_dtype);
[[nodiscard]] bool suits_token_rounding(const Staging& staging, int multiprocessors);
void launch_token_rounding(Staging staging, bool dependent, Stream stream);

}  // namespace garfish::detail::gpu
