#pragma once

#include <cstdint>

#include "cuda/kernels/params.hpp"
#include "cuda/tactics/kernel_loader.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// Bytes of shared memory for a block. Any call may have a norm, or come before one, so this leaves room for
/// a row pass.
int shared_budget(const GpuProperties& gpu, int blocks_per_multiprocessor);

struct StageShape {
  InputForm input;
  int stage_depth;
  int tiles;  ///< Channel tiles.
  int box_tokens;
};

/// As many stages as fit between two offsets, which may be too few to run on. `epilogue_offset` is their end.
SharedLayout lay_out_ring(const PackedLayout& layout, const StageShape& stage, int begin, int end);

/// A product kernel, and the choices that it leaves to run time.
struct KernelTactic {
  LoadedKernel kernel;
  int split = 1;
  /// Consumer warps that divide a patch's channels. They are whole teams.
  int warp_columns = 1;
  /// 2 leaves half of the shared memory to another block, which may be of the next kernel.
  int blocks_per_multiprocessor = 1;
  int shared_budget = 0;  ///< Bytes that a block may therefore take.
  /// Divides the channels as for one token, however many there are. Where the tile is not fixed, how many a
  /// warp has decides the order of its sums.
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
};

/// How a tactic lays one call out over the GPU.
struct Geometry {
  Schedule schedule;
  SharedLayout shared;
  int shared_bytes;
  std::int64_t patches;  ///< A pair's two count as one.
};

Geometry plan_geometry(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t tokens);

/// Makes a product whose blocks take several patches each leave room for the next kernel, and start it at
/// once.
void leave_room(Geometry& geometry);

/// Whether the tactic can run the layer, for every number of tokens.
bool fits(const KernelTactic& tactic, const PackedLayout& layout);

}  // namespace garfish::detail::gpu
