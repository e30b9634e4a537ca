#pragma once

#include "cuda/kernels/catalog.hpp"
#include "garfish/scheme.hpp"

namespace garfish::detail::gpu {

/// The work of converting a tile, against that for symmetric int4 and bf16.
struct ConversionWork {
  double dense;
  double for_fp8;  ///< Levels for FP8 tensor cores.
  double fp8;
  double nvfp4;
  double mxfp4;
  double two_steps;      ///< Integers with zero points, or in f16.
  double mma_two_steps;  ///< The same in the `mma` loop, which has no shortcut for zero points.
  double fine;           ///< Integers in short groups.
  double int8;           ///< This multiplies the last three.

  [[nodiscard]] double of(const Kernel& kernel, const Scheme& scheme) const;
};

/// In clocks of a multiprocessor.
struct LoopCosts {
  double converting;     ///< For a tile.
  double multiplying;    ///< For a tile and a token.
  double latency;        ///< What a lone team of warps takes for a stage.
  double tile_latency;   ///< What each of a warp's tiles adds to that.
  double token_latency;  ///< The same for each token of each tile.
  double power;          ///< For a tile and a token, anywhere on the GPU: what they take from the clock.
  double overlap;        ///< The power of the soft maximum of the loop's limits.
  double sharing;        ///< Multiplies the loop where two blocks share a multiprocessor.
  double loading;        ///< What the loaders take for an input tile.
  double launch_us;
  double filling_us;  ///< For each input tile of the first stage.
  double no_room_us;  ///< Where the next kernel cannot start beside this one.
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
  LoopCosts w4a8_batch;
  LoopCosts fast_w4a8_batch;
  double group_scale_clocks;   ///< For a tile and a token, where activations have a scale for each group.
  double group_scale_latency;  ///< The same for `LoopCosts::token_latency`.

  double load_latency_clocks;  ///< From a stage's release until it is full again.
  double dram_latency_clocks;  ///< From asking for weights until they land.
  double copying_clocks;       ///< For a byte that `cp.async` loads.
  double power_per_byte;       ///< Of activations from L2, as `LoopCosts::power` counts.
  double rereading;     ///< The share of the weights that further blocks of tokens read from DRAM again.
  double copy_bytes;    ///< What DRAM could have read in the time that it loses between two copies.
  double dram_overlap;  ///< The power of the soft maximum of DRAM and all else.
  double sharing_dram;  ///< What reading takes with two blocks on each multiprocessor, against one.
  double beside_dram;   ///< The same with one block that leaves room, and so keeps fewer bytes in flight.
  double prefilling;    ///< The share of such a block's ring that it fills before the previous kernel ends.
  double idle_alone;    ///< The share of starting and storing in which DRAM idles.
  double idle_beside;   ///< The same where the next kernel can start beside this one.

  double storing_us;  ///< For each 16 channels by 8 tokens of a patch.
  double adding_us;   ///< The same for each part of its sums.
  double restart_us;  ///< Between two rounds of blocks that are not persistent.
  double cluster_us;
  double peer_us;          ///< For each other block of a cluster.
  double crowded_peer_us;  ///< The same again where two blocks share a multiprocessor.
  double pairing_us;
  double refilling_us;  ///< Where the ring cannot hold all of a block's weights.

  /// Patches that the busiest multiprocessor gains when only some persistent blocks have a last round, since
  /// two of those may share it.
  double ragged_patches;

  // These multiply the loops of blocks that take half of a multiprocessor.
  double doubling_up;  ///< If there could be one on each. Two may still be placed on one, beside an idle one.
  double forced_doubling_up;  ///< If there are few enough for that, but not in whole clusters.
  double lone_doubling_up;    ///< Once more for either, without split-K.
  double odd_doubling_up;     ///< For clusters of three, which are placed worst.

  CublasCosts cublas_dense;
  CublasCosts cublas_fp8;
  CublasCosts cublas_blocks;
  double expanding_us;  ///< For the launches of dequantizing and then cuBLASLt.
  double expanding;     ///< Their traffic, against plain reads of as many bytes.
};

extern const Costs fitted_costs;

}  // namespace garfish::detail::gpu
