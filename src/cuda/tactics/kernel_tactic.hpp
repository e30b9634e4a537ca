#pragma once

#include <span>
#include <string>
#include <vector>

#include "cuda/tactics/kernel_loader.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// A product kernel, and the choices that it leaves to run time.
struct KernelTactic {
  LoadedKernel kernel;
  /// The factor of split-K across the blocks of a cluster.
  int split = 1;
  /// Consumer warps that divide a patch's channels. They are whole teams.
  int warp_columns = 1;
  /// 2 leaves half of the shared memory to another block, which may be of the next kernel.
  int blocks_per_multiprocessor = 1;
  int shared_budget = 0;  ///< Bytes of shared memory for a block.
  /// For batch invariance: divides the channels as for one token, whatever the call has. Unless the tile is
  /// fixed, the number of tiles that a warp gets decides the order of its sums.
  bool fixed_patches = false;
  bool paired = false;  ///< See `Schedule::paired`.

  /// Blocks of a cluster that have patches of their own.
  [[nodiscard]] int cluster_patches() const { return paired ? 2 : 1; }
  [[nodiscard]] int cluster_size() const { return split * cluster_patches(); }
  [[nodiscard]] int clusters_at_once() const { return kernel.clusters_at_once[cluster_size()]; }
  /// Input tiles in a stage.
  [[nodiscard]] int stage_depth() const { return kernel.consumer_warps / warp_columns; }
  [[nodiscard]] bool adds_partial_sums() const { return !kernel.is_persistent || split * stage_depth() > 1; }
  /// The most channel tiles in a patch.
  [[nodiscard]] int tile_capacity() const { return warp_columns * kernel.warp_tiles; }
  [[nodiscard]] int team_tiles() const { return kernel.team_warps * kernel.warp_tiles; }

  /// See `Executor::slowdown_in_models`. Blocks that take half of a multiprocessor gain from overlapping
  /// their neighbours, which in a model often leave them no room. The figure comes from timing each tactic in
  /// a chain and inside five transformer blocks, with 1 to 64 tokens on an H100.
  [[nodiscard]] double slowdown_in_models() const {
    return kernel.has_tma && blocks_per_multiprocessor == 2 ? 1.08 : 1;
  }

  /// The first words of its name.
  [[nodiscard]] std::string family() const;
  [[nodiscard]] std::string name() const;
};

/// Every way in which these kernels can run the layer.
std::vector<KernelTactic> list_kernel_tactics(const GpuProperties& gpu, const PackedLayout& layout,
                                              std::span<const LoadedKernel> kernels, bool batch_invariant);

}  // namespace garfish::detail::gpu
