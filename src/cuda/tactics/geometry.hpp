#pragma once

#include <cstdint>

#include "cuda/kernels/params.hpp"
#include "cuda/tactics/kernel_tactic.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// Bytes of shared memory for a block. Any call may have a norm, or come before one, so this leaves room for
/// a row pass.
int shared_budget(const GpuProperties& gpu, int blocks_per_multiprocessor);

/// The least shared memory with which two blocks cannot share a multiprocessor.
int over_half_shared_bytes(const GpuProperties& gpu);

struct StageShape {
  InputForm input;
  int stage_depth;
  int tiles;  ///< Channel tiles.
  int box_tokens;
};

/// Lays out as many stages as fit between two offsets, which may be too few to run. The result's
/// `epilogue_offset` is the end of the ring.
SharedLayout lay_out_ring(const PackedLayout& layout, const StageShape& stage, int begin, int end);

/// How a tactic lays one call out over the GPU.
struct Geometry {
  Schedule schedule;
  SharedLayout shared;
  int shared_bytes;
  std::int64_t patches;  ///< A block pair's two count as one.
};

Geometry plan_geometry(const KernelTactic& tactic, const PackedLayout& layout, std::int64_t tokens);

/// If blocks compute several patches each, this shrinks the grid as far as it can without adding a round, and
/// lets the next kernel start at once on the free multiprocessors.
void leave_room(Geometry& geometry);

/// Whether the tactic can run the layer, for every number of tokens.
bool fits(const KernelTactic& tactic, const PackedLayout& layout);

}  // namespace garfish::detail::gpu
