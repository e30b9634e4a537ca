// Puts 16-bit activations in a layer's input order, and does nothing else. A block has a token, or a slice of
// one, and a thread has runs of it.

#include <algorithm>

#include "core/sizes.hpp"
#include "cuda/launch.hpp"
#include "cuda/rows/row_kernels.hpp"
#include "cuda/rows/sources.cuh"

namespace garfish::detail::gpu {
namespace {

/// Where the activations of a run come from. Padding reads the first input and masks it.
class Picks {
 public:
  __device__ __forceinline__ Picks(const RowPass& pass, int position) {
    const std::int32_t* order = pass.order + std::min(position, positions_of(pass) - run_length);
    const auto first = load<int4>(order, 0);
    const auto second = load<int4>(order, 1);
    const int inputs[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
#pragma unroll
    for (int index = 0; index < run_length; ++index) {
      const bool exists = static_cast<unsigned>(inputs[index]) < static_cast<unsigned>(pass.x.columns);
      offsets_[index] = exists ? 2 * inputs[index] : 0;
      masks_[index / 2] |= exists ? 0xFFFF << index % 2 * 16 : 0;
    }
  }

  /// Keeps the compiler from delaying the constructor's work until the picks are used. All lanes must call
  /// it.
  __device__ __forceinline__ void pin() {
    for (int& offset : offsets_) offset = keep_in_register(offset);
    for (int& mask : masks_) mask = keep_in_register(mask);
  }

  [[nodiscard]] __device__ __forceinline__ uint4 from(const std::uint16_t* row) const {
    const auto value = [&](int index) {
      return load<std::uint16_t>(reinterpret_cast<const std::byte*>(row) +
                                 static_cast<unsigned>(offsets_[index]));
    };
    const auto pair = [&](int first) {
      return __byte_perm(value(first), value(first + 1), 0x5410) & masks_[first / 2];
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

 private:
  int offsets_[run_length] = {};  ///< In bytes.
  int masks_[run_length / 2] = {};
};

__device__ __forceinline__ void gather_runs(const RowPass& pass, const std::uint16_t* row, int position,
                                            Picks picks) {
  auto* to = row_of<std::uint16_t>(pass.to);
  if (position >= positions_of(pass)) return;
#pragma unroll 1
  while (true) {
    store(to + position, 0, picks.from(row));
    position += static_cast<int>(gridDim.y) * position_step();
    if (position >= positions_of(pass)) return;
    picks = Picks(pass, position);
  }
}

__global__ void __launch_bounds__(most_row_threads, 2)
    reordering_kernel(const __grid_constant__ RowPass pass, bool in_shared) {
  release_next_kernel();
  if (!pass.settled) wait_for_previous_kernel();
  const int position = static_cast<int>(blockIdx.y) * position_step() + first_position();
  Picks picks(pass, position);
  const auto* row = row_of<const std::uint16_t>(pass.x);
  if (in_shared) {
    wait_for_previous_kernel();
    gather_runs(pass, copy_to_shared(row, static_cast<int>(pass.x.columns)), position, picks);
  } else {
    picks.pin();
    // Without the condition, ptxas would move the wait above the work on the picks.
    if (pass.settled) wait_for_previous_kernel();
    gather_runs(pass, row, position, picks);
  }
}

}  // namespace

void load_reordering() {
  load_kernel(reinterpret_cast<const void*>(&reordering_kernel), most_shared_row_bytes);
}

bool suits_reordering(const RowPass& pass) {
  return only_changes_form(pass) && pass.order != nullptr && pass.pre_scale == nullptr &&
         pass.rounding == InputRounding::none && has_whole_runs(pass.x) &&
         pass.x.columns * 2 <= most_shared_row_bytes;
}

void launch_reordering(RowPass pass, const RowLaunch& launch) {
  const int multiprocessors = launch.multiprocessors;
  const std::int64_t tokens = pass.x.rows;
  const int runs = static_cast<int>(pass.to.columns) / run_length;
  // Only one small block without shared memory fits beside a product's block. If the pass needs more blocks
  // than that, it is better to give up the overlap and gather from shared memory.
  const int small_slices = ceil_div(runs, least_row_threads);
  bool in_shared = tokens * small_slices > multiprocessors;
  const auto slices = static_cast<int>(std::clamp<std::int64_t>(multiprocessors / tokens, 1, small_slices));
  launch_kernel(reinterpret_cast<const void*>(&reordering_kernel),
                {.grid = dim3(static_cast<unsigned>(tokens), static_cast<unsigned>(slices)),
                 .threads = std::min(round_up(ceil_div(runs, slices), warp_lanes), most_row_threads),
                 .shared_bytes = in_shared ? static_cast<int>(pass.x.columns) * 2 : 0,
                 .dependent = launch.dependent,
                 .stream = launch.stream},
                pass, in_shared);
}

}  // namespace garfish::detail::gpu
