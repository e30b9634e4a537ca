#pragma once

#include "cuda/kernels/catalog.hpp"
#include "garfish/scheme.hpp"

namespace garfish::detail::gpu {

/// The work of converting a tile, against that for symmetric int4 and bf16.
struct ConversionWork {
  double dense;
  double for_fp8;  ///< Levels for FP8 tensor cores.
  double rounded_to_fp8;
  double fp8;
  double nvfp4;
  double mxfp4;
  double two_steps;  ///< Integers with zero points, or in f16.
  double fine;       ///< Integers in short groups.
  double int8;       ///< This multiplies the last two.

  [[nodiscard]] double of(const Kernel& kernel, const Scheme& scheme) const;
};

/// In clocks of a multiprocessor.
struct LoopCosts {
  double converting;     ///< For a tile.
  double multiplying;    ///< For a tile and a token.
  double beside;         ///< For a tile: what does not overlap with the tensor cores' work.
  double latency;        ///< What a lone team of warps takes to convert its part of a stage.
  double token_latency;  ///< What each token adds to that.
  double overlap;        ///< The power of the soft maximum of a loop's limits.
  double energy;         ///< For a tile and a token, if the whole GPU ran at its power limit.
  double launch_us;
};

struct CublasCosts {
  double launch_us;
  double multiplying;  ///< Clocks of a multiprocessor for a tile and a token.
  double reading;      ///< Against plain reads of the weights.
  double overlap;      ///< The power of the soft maximum of those two.
  double rounding;     ///< The share of a ragged last round of its tiles that is lost.
  double padding;      ///< What a token costs that its last tile lacks, against one that is there.
};

/// The constants of the cost model for linear layers. benchmarks/cost_model/ fits them, and takes this for an
/// array of doubles.
struct Costs {
  ConversionWork conversion;
  LoopCosts decode;
  LoopCosts mma_batch;
  LoopCosts batch;
  LoopCosts fp8_batch;
  LoopCosts fast_fp8_batch;
  double group_scale_clocks;  ///< For a tile and a token, where activations have a scale for each group.

  double loader_clocks;          ///< For an input tile.
  double load_latency_clocks;    ///< From a stage's release until it is full again.
  double clocks_per_byte;        ///< From L2 to a multiprocessor.
  double async_clocks_per_byte;  ///< The same by `cp.async`.
  double energy_per_byte;        ///< From L2, in the units of `LoopCosts::energy`.
  double rereading;     ///< The share of the weights that each further block of tokens reads from DRAM.
  double dram_overlap;  ///< The powers of the soft maxima of the loop with DRAM, and with the power limit.
  double energy_overlap;

  double filling_stages;  ///< That pass before a patch's loop is up to speed.
  double storing_us;      ///< For each 16 channels by 8 tokens of a patch.
  double adding_us;       ///< The same for each part of its sums.
  double restart_us;      ///< Between two rounds of blocks that are not persistent.
  double cluster_us;
  double peer_us;          ///< For each other block of a cluster.
  double crowded_peer_us;  ///< The same again where two blocks share a multiprocessor.
  double pairing_us;
  double no_room_us;  ///< Where the next kernel cannot start beside this one.
  /// Blocks that leave half of a multiprocessor free may be placed two on one, beside an idle one.
  double doubling_up;
  double sharing;    ///< What two blocks on each multiprocessor take, against their limits.
  double idling_us;  ///< If all multiprocessors had no block.
  double row_pass_us;

  CublasCosts cublas_dense;
  CublasCosts cublas_fp8;
  CublasCosts cublas_blocks;
  double expanding_us;  ///< For the launches of dequantizing and then cuBLASLt.
  double expanding;     ///< Their traffic, against plain reads of as many bytes.
};

extern const Costs fitted_costs;

}  // namespace garfish::detail::gpu
