#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/params.hpp"
#include "weights/routes.hpp"

// What the host and `routed_kernel` agree on.

namespace garfish::detail::gpu {

/// Up to this many routes, each block sorts them for itself, which is quicker than a kernel that does it for
/// all.
inline constexpr int most_warp_sorted_routes = warp_lanes;
/// Rows in one copy through the tensor map of activations.
inline constexpr int routed_box_tokens = 32;
/// In kernels of up to this many tokens, most of a TMA box would be other experts' rows, so a token block's
/// rows are copied one by one.
inline constexpr int most_unboxed_tokens = 64;

/// Whether the loop supports split-K among its teams of warps. With few rows, a layer may have too few
/// channels to give every team its own, and a team that works alone spends most of its time waiting for its
/// previous product.
constexpr bool divides_inputs(const LoopTraits& loop) {
  return loop.instruction == Instruction::mma || (loop.input.is_fp8() && loop.tokens <= 32);
}

/// How the channel tiles are cut into patches, once the GPU knows how many token blocks there are.
struct TileCut {
  int tiles;
  int unit;  ///< A patch has a multiple of this many tiles, unless it is the last.
  int units;
  int least_parts;
  int grid_blocks;

  /// The patches for each token block: as many as fit in the rounds of the grid that `least_parts` would need
  /// anyway.
  [[nodiscard]] constexpr int parts(int token_blocks) const {
    const unsigned rounds = ceil_div(static_cast<unsigned>(token_blocks * least_parts), grid_blocks);
    return std::min(static_cast<int>(rounds * grid_blocks / token_blocks), units);
  }

  [[nodiscard]] constexpr IndexRange part(int parts, int index) const {
    const IndexRange range = EvenSplit(units, parts)[index];
    return {range.begin * unit, std::min(range.count * unit, tiles - range.begin * unit)};
  }
};

/// A patch, as the scheduler passes it to the block's other warps. An entry with no rows ends the queue. Its
/// `channel_tiles` instead holds the range of bytes that this block prefetches for the `Handover`.
struct alignas(16) RoutedPatch {
  IndexRange channel_tiles;
  IndexRange rows;
  int expert;
  bool reads_once;  ///< No other patch has the same weights.
};

/// Short patches need several entries to keep the ring full.
inline constexpr int queue_entries = 4;

/// The start of the queue of patches in shared memory. Its entries follow. Each is a `RoutedPatch`, the
/// `ChannelEpilogue`s of its tiles, and the row of x for each of its rows.
struct QueueHead {
  std::uint64_t filled[queue_entries];
  std::uint64_t empty[queue_entries];
  // The route table of a call with so few routes that each block sorts them for itself.
  TokenBlock blocks[most_warp_sorted_routes];
  int route_of_row[most_warp_sorted_routes];
};

struct QueueLayout {
  int offset;
  int entry_bytes;
  int sources_offset;  ///< Within an entry.
};

/// DRAM would idle from the up product's last load until the down product has started and found its patches.
/// So each block of the up product ends by prefetching into L2 a slice of the weights that the down product
/// reads first.
struct Handover {
  const std::byte* weights;  ///< The first expert's.
  int expert_bytes;
  /// The token blocks that the down product's first round of patches covers. With 0, nothing is prefetched.
  int token_blocks;
  int slice_bytes;  ///< The most that one block prefetches.
};

struct RoutedParams {
  /// Its weights are the first expert's. Of its schedule, only the split and the stages count. Partial sums
  /// have room of their own, before the ring.
  ProductParams product;
  std::int64_t expert_stride;
  int input_tiles;
  Routes routes;
  RouteTable table;
  BlockCut block_cut;
  TileCut tile_cut;
  QueueLayout queue;
  Handover handover;
  bool is_sorted;
  /// Whether this is the up product. That releases the next kernel only after its own wait, so the down
  /// product can read the routing, and load weights, before it waits.
  bool is_up;
  bool gathers;       ///< x has a row for each token, and not for each route.
  bool copies_boxes;  ///< Activations are loaded by TMA, and not by `cp.async`.
};

struct RoutedMaps {
  CUtensorMap activations;
  CUtensorMap weights;  ///< A copy is a `TileCut::unit` of row-major tiles.
};

}  // namespace garfish::detail::gpu
