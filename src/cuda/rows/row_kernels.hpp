#pragma once

#include <cstdint>

#include "backend/aligned_rows.hpp"
#include "backend/row_pass.hpp"
#include "cuda/runtime.hpp"
#include "garfish/device.hpp"

// The kernels of row passes, as the host sees them.

namespace garfish::detail::gpu {

/// A block of this many threads, with 32 registers each, fits beside two blocks of a product.
inline constexpr int least_row_threads = 128;
inline constexpr int most_row_threads = 1024;
inline constexpr int most_shared_row_bytes = 64 << 10;
static_assert(2 * max_norm_columns <= most_shared_row_bytes, "a norm's row is gathered from shared memory");
/// A run is the 16-bit activations of one 16-byte load.
inline constexpr int run_length = 8;

/// With few tokens a product is short, so the blocks of a row pass must fit beside the product's and overlap
/// it.
inline bool has_few_tokens(const ConstMatrix& x, int multiprocessors) {
  return x.rows * 4 <= multiprocessors;
}

/// Whether a thread can read or write any run of it with one instruction.
inline bool has_whole_runs(const ConstMatrix& matrix) {
  return bit_width(matrix.dtype) <= 16 && has_aligned_rows(matrix) && matrix.columns % run_length == 0;
}

/// Whether the pass only gives 16-bit or rounded activations the form that a product takes.
inline bool only_changes_form(const RowPass& pass) {
  return !pass.has_norm() && pass.finish.changes_nothing() && pass.bias.data == nullptr &&
         has_whole_runs(pass.to);
}

struct RowLaunch {
  int multiprocessors;
  int shared_bytes;  ///< Of each multiprocessor.
  bool dependent;
  Stream stream;
};

// Each `load_` function loads kernels onto the current GPU.

void load_any_pass(DType dtype);
void launch_any_pass(RowPass pass, const RowLaunch& launch);

// A product waits for the whole pass before it, so every instruction there adds to the call. Hopper therefore
// has lean kernels for the three commonest passes, which give the same bits.

void load_norm(const GpuProperties& gpu, DType dtype);
[[nodiscard]] bool suits_norm(const RowPass& pass);
void launch_norm(RowPass pass, const RowLaunch& launch);

void load_reordering();
[[nodiscard]] bool suits_reordering(const RowPass& pass);
void launch_reordering(RowPass pass, const RowLaunch& launch);

void load_token_rounding(DType dtype);
[[nodiscard]] bool suits_token_rounding(const RowPass& pass, int multiprocessors);
void launch_token_rounding(RowPass pass, const RowLaunch& launch);

}  // namespace garfish::detail::gpu
