#pragma once

#include <cstdint>

#include "cuda/kernels/params.hpp"
#include "cuda/tactics/kernel_tactic.hpp"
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
