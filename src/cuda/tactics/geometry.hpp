#pragma once

#include <cstdint>

#include "cuda/kernels/params.hpp"
#include "cuda/tactics/kernel_loader.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// A decode or batch kernel, and the choices that it leaves to run time.
struct KernelTactic {
  LoadedKernel kernel;
  int split = 1;
  /// Consumer warps that divide a patch's channels: all of them in the batch kernel.
  int warp_columns = 1;
  int knob = 0;
  int ring_limit = 1 << 20;
  int waves = 1;

  /// Input tiles in a stage.
  [[nodiscard]] int stage_depth() const { return kernel.consumer_warps / warp_columns; }
  /// The most channel tiles in a patch.
  [[nodiscard]] int tile_capacity() const { return warp_columns * kernel.warp_tiles; }
};

/// How a tactic lays one call out over the GPU.
struct Geometry {
  Schedule schedule;
  SharedLayout shared;
  int shared_bytes;
  std::int64_t patches;
  std::int64_t clusters;
};

Geometry plan_geometry(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t tokens);

/// Whether the tactic can run the layer, for every number of tokens.
bool fits(const KernelTactic& tactic, const PackedLayout& layout);

/// The packed buffer of a call as kernels take it.
PackedWeights kernel_view(const PackedLayout& layout, const std::byte* packed, bool settled);

}  // namespace garfish::detail::gpu
