#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/routed/patch_queue.cuh"

namespace garfish::detail::gpu {

/// The warps that load each patch's activations. TMA cannot gather, so they copy rows by `cp.async`, unless
/// the rows are many and already consecutive. A patch's other tokens are stale bytes, whose sums are never
/// stored.
///
/// There is no proxy fence between those copies and `wgmma`, as in other Hopper kernels that gather: the
/// barrier completes only once the bytes are in shared memory. The tests that replay calls under load check
/// this.
template <LoopTraits Traits>
class RowLoader {
 public:
  static constexpr int warps = 2;
  static constexpr int threads = warps * warp_lanes;

  /// `thread` counts the threads of these warps.
  __device__ __forceinline__ RowLoader(const RoutedParams& params, const RoutedMaps& maps, int thread)
      : params_(params),
        x_(params.product.x),
        maps_(maps),
        thread_(thread),
        depth_(thread / box_pieces & (stage_depth() - 1)),
        first_row_(thread / box_pieces >> depth_bits()) {}

  /// This also lets the next kernel start, once the rest of the work fits in the ring.
  __device__ __forceinline__ void load(PatchQueue queue, Ring ring) const {
    wait_for_previous_kernel();
    queue.for_each([&](const RoutedPatch& routed) {
      const int rows = routed.rows.count;
      const int* sources = queue.sources();
#pragma unroll 1
      for (int input_tile = 0; input_tile < params_.input_tiles;
           input_tile += stage_depth(), ring.advance()) {
        ring.wait_until_empty();
        if (has_boxes && params_.copies_boxes) {
          copy_boxes(ring, routed.rows, input_tile);
        } else if ((input_tile + stage_depth()) * tile_row_bytes <= x_.row_bytes) {
          copy_rows<false>(ring, sources, rows, input_tile);
        } else if (input_tile + depth_ < params_.input_tiles) {
          copy_rows<true>(ring, sources, rows, input_tile);
        }
        if (Traits.input.is_fp8() && x_.group_scales != nullptr) copy_scales(ring, sources, rows, input_tile);
        arrive_after_copies(ring.activations_barrier());
      }
    });
    release_next_kernel();
    wait_for_copies();  // A thread may not exit with copies in flight.
  }

 private:
  static constexpr bool has_boxes = Traits.tokens > most_unboxed_tokens;
  static constexpr int boxes = tile_boxes(Traits.input);
  static constexpr int tile_row_bytes = boxes * box_row_bytes;
  /// This many threads, a team, copy one row of a box together. A team serves one input tile of each stage.
  static constexpr int box_pieces = box_row_bytes / 16;
  static constexpr int teams = threads / box_pieces;

  [[nodiscard]] __device__ __forceinline__ int stage_depth() const {
    return divides_inputs(Traits) ? params_.product.schedule.stage_depth : 1;
  }
  [[nodiscard]] __device__ __forceinline__ int depth_bits() const { return __ffs(stage_depth()) - 1; }

  /// These warps share their schedulers with consumers, and must keep up with the tensor cores, so each
  /// instruction counts. So only the stage that reaches past the end of the rows (`Ends`) checks for that
  /// end, and fills in zeros.
  template <bool Ends>
  __device__ __forceinline__ void copy_rows(const Ring& ring, const int* sources, int rows,
                                            int input_tile) const {
    const int piece_offset = thread_ % box_pieces * 16;
    const int place = (input_tile + depth_) * tile_row_bytes + piece_offset;
    const std::byte* first = x_.data + place;
    const std::uint32_t start = shared_address(ring.activations(depth_)) + piece_offset;
    const auto copy = [&](bool exists, std::uint32_t to, unsigned source, int box) {
      const std::byte* from =
          first + std::uint64_t{source} * static_cast<unsigned>(x_.stride_bytes) + box * box_row_bytes;
      if constexpr (Ends) {
        const int bytes = std::clamp(x_.row_bytes - place - box * box_row_bytes, 0, 16);
        copy_16_async_if(exists, to, bytes > 0 ? from : x_.data, bytes);
      } else {
        copy_16_async_if(exists, to, from);
      }
    };
    if (Traits.has_fixed_tile && stage_depth() == 1) {
      constexpr int usual_burst = has_boxes ? 4 : 2;
      copy_in_bursts<Ends ? 1 : usual_burst>(start, sources, rows, copy);
    } else {
#pragma unroll 1
      for (int row = first_row_; row < rows; row += teams >> depth_bits()) {
        const unsigned source = sources[row];
#pragma unroll
        for (int box = 0; box < boxes; ++box)
          copy(true, swizzled(start + box * params_.product.shared.box_bytes + row * box_row_bytes), source,
               box);
      }
    }
  }

  /// A team's rows lie eight apart. So they have the same swizzle, and their places differ by constants.
  template <int Burst, class Copy>
  __device__ __forceinline__ void copy_in_bursts(std::uint32_t start, const int* sources, int rows,
                                                 const Copy& copy) const {
    std::uint32_t to = swizzled(start + first_row_ * box_row_bytes);
#pragma unroll 1
    for (int row = first_row_; row < rows; row += Burst * teams, to += Burst * teams * box_row_bytes) {
      unsigned own[Burst];
#pragma unroll
      for (int each = 0; each < Burst; ++each) own[each] = sources[row + each * teams];
#pragma unroll
      for (int each = 0; each < Burst; ++each) {
#pragma unroll
        for (int box = 0; box < boxes; ++box)
          copy(row + each * teams < rows, to + (box * Traits.tokens + each * teams) * box_row_bytes,
               own[each], box);
      }
    }
  }

  __device__ __forceinline__ void copy_boxes(const Ring& ring, IndexRange rows, int input_tile) const {
    if constexpr (has_boxes) {
      if (thread_ != 0) return;
      std::uint64_t* barrier = ring.activations_barrier();
      expect_more_bytes(barrier, round_up(rows.count, routed_box_tokens) * boxes * box_row_bytes);
#pragma unroll 1
      for (int row = 0; row < rows.count; row += routed_box_tokens) {
#pragma unroll
        for (int box = 0; box < boxes; ++box) {
          const std::int32_t corner[] = {(input_tile * boxes + box) * box_row_bytes, rows.begin + row};
          ptx::cp_async_bulk_tensor(ptx::space_shared, ptx::space_global,
                                    ring.activations(0) + (box * Traits.tokens + row) * box_row_bytes,
                                    &maps_.activations, corner, barrier);
        }
      }
    }
  }

  __device__ __forceinline__ void copy_scales(const Ring& ring, const int* sources, int rows,
                                              int input_tile) const {
    const int depth = thread_ & (stage_depth() - 1);
    const float* scales = x_.group_scales + (input_tile + depth) * x_.group_stride;
#pragma unroll 1
    for (int row = thread_ >> depth_bits(); row < rows; row += threads >> depth_bits())
      copy_4_async(shared_address(ring.input_factors(depth)) + row * 4, scales + sources[row]);
  }

  const RoutedParams& params_;
  const Activations& x_;
  const RoutedMaps& maps_;
  int thread_;
  int depth_;
  int first_row_;
};

}  // namespace garfish::detail::gpu
