#pragma once

#include <cstdint>

#include "cuda/kernels/routed/params.hpp"
#include "cuda/tactics/kernel_loader.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// A routed kernel for one projection, and the choices that it leaves to run time.
struct RoutedTactic {
  LoadedKernel kernel;
  int stage_depth = 1;  ///< The factor of split-K among teams of warps; see `divides_inputs`.
  int blocks_per_multiprocessor = 1;
  int shared_budget = 0;  ///< Bytes that a block may take.

  [[nodiscard]] int warp_columns() const { return kernel.consumer_warps / stage_depth; }
  [[nodiscard]] BlockCut block_cut(std::int64_t tokens) const;
};

/// What a multiprocessor holds at a time.
enum class Sharing {
  none,        ///< One block.
  two_blocks,  ///< Two of one product, which hide each other's latencies.
  /// One of each product, so that the down product has its weights when the up product ends. The down
  /// product's block takes over half of the shared memory, so that two of them cannot share a multiprocessor.
  side_by_side,
};

struct ExpertsTactic {
  RoutedTactic up;
  RoutedTactic down;
  Sharing sharing;
  /// A row pass copies x in the order of the routes, so that TMA can load it. That pays for wide experts.
  bool copies_rows = false;
};

/// How a tactic lays one call out over the GPU, as far as the host can know it.
struct RoutedGeometry {
  TileCut tile_cut;
  SharedLayout shared;
  QueueLayout queue;
  int shared_bytes;
  int stages_in_flight;
};

/// `mixture` only bounds the number of token blocks.
RoutedGeometry plan_geometry(const RoutedTactic& tactic, const PackedLayout& layout, const Mixture& mixture,
                             std::int64_t tokens);

/// The most token blocks that a call with this many tokens can have, whatever its routing.
std::int64_t most_token_blocks(const Mixture& mixture, BlockCut cut, std::int64_t tokens);

/// Whether the tactic can run the layer, for every number of tokens.
bool fits(const RoutedTactic& tactic, const PackedLayout& layout);

}  // namespace garfish::detail::gpu
