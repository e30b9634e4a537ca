#pragma once

#include <vector>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"

// The kernel for every linear layer's product. It computes transpose(y) = W * transpose(x), so that converted
// weights are the operand that comes from registers, and tokens pad to 8 rather than 64.
//
// A block computes one patch (an output tile of y) at a time. Its warps are specialized: the last ones run
// the `Loader`, which fills a ring of stages in shared memory with weights and activations, and the others
// are consumers. `product_kernel` starts both, and `consume` has a consumer's steps: wait for the previous
// kernel, run the main loop, apply the tokens' scales, add the partial sums of split-K, and store.
//
// A `Loop` is the main loop. It has `traits` and an `Element` type, and is constructed for each patch.
// `share()` is the warp's part of that patch, and `multiply(accumulators, ring)` computes it.

namespace garfish::detail::gpu {

/// Runs the epilogue. With split-K, several warps or blocks each hold a part of every sum, so it adds those
/// first.
template <class Loop, int Tiles, int Octets>
__device__ __forceinline__ void store_patch(const ProductParams& params, const SharedMemory& shared,
                                            const Patch& patch, int warp, const WarpShare& share,
                                            const Accumulator (&accumulators)[Tiles][Octets]) {
  const auto store = [&](int tile, int first_octet, const auto& sums) {
    TileWriter<typename Loop::Element>(params.y, shared, patch, tile).store(first_octet, sums);
  };
  if (!Loop::traits.is_persistent || params.schedule.split * params.schedule.stage_depth > 1) {
    add_partial_sums<Loop::traits.consumer_warps>(params, shared, patch, warp, share, accumulators, store);
  } else if constexpr (Loop::traits.is_persistent) {
    wait_for_copies();
    __syncwarp();  // Lanes read epilogues that others have copied.
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      if (tile < share.tiles.count) store(share.tiles.begin + tile, 0, accumulators[tile]);
    }
    // The next patch's `ChannelEpilogue`s overwrite these. Unless the tile is fixed, another warp may be the
    // one that copies them, so all consumers must have finished reading.
    if constexpr (Loop::traits.has_fixed_tile) {
      __syncwarp();
    } else {
      sync_first_threads<Loop::traits.consumer_warps * warp_lanes>();
    }
  }
}

template <class Loop>
__device__ __forceinline__ void consume(const ProductParams& params, const SharedMemory& shared, int warp) {
  constexpr int tokens = Loop::traits.tokens;
  Ring ring(shared);
  const auto compute = [&](const Patch& patch) {
    // Do as much as possible before the wait: in a chained call, only the work after it adds to the time.
    Loop loop(params, patch, warp);
    const WarpShare& share = loop.share();
    if (share.depth == 0) prefetch_epilogues(params.weights, shared, patch, share.tiles);
    wait_for_previous_kernel();
    begin_push(params.y.exchange, shared);
    if (share.depth == 0) prefetch_residual<tokens>(params.y, patch, share.tiles);

    const auto source_of = [&](int token) { return patch.tokens.begin + token; };
    WarpTokenFactors<tokens, decltype(source_of)> token_factors(params.y.factors, patch, source_of);
    Accumulator accumulators[Loop::traits.warp_tiles][Loop::traits.octets()] = {};
    loop.multiply(accumulators, ring);
    token_factors.apply(accumulators);
    store_patch<Loop>(params, shared, patch, warp, share, accumulators);
  };
  if constexpr (Loop::traits.is_persistent) {
    for_each_patch<tokens>(params, compute);
  } else {
    compute(Patch::at<tokens>(params, cluster_index()));
  }
}

/// The loop's traits, with the loader's own needs applied.
template <class Loader, class Loop>
inline constexpr LoopTraits kernel_traits = Loader::adapt(Loop::traits);

template <class Loader, class Loop>
__global__ void __launch_bounds__(kernel_traits<Loader, Loop>.threads(),
                                  kernel_traits<Loader, Loop>.blocks_per_multiprocessor)
    product_kernel(const __grid_constant__ ProductParams params,
                   const __grid_constant__ typename Loader::Maps maps) {
  constexpr LoopTraits traits = kernel_traits<Loader, Loop>;
  const int warp = warp_index();
  if (warp == traits.consumer_warps + 1) Loader::prefetch_weights(params, maps);
  const SharedMemory shared(params.shared);
  shared.initialize_barriers(warp, Loader::weight_arrivals, 1, traits.consumer_warps);
  Loader::join_cluster(params, shared);
  if (!params.weights.settled) wait_for_previous_kernel();

  if (warp >= traits.consumer_warps) {
    if constexpr (traits.moves_registers) shrink_warpgroup_registers<traits.loader_registers()>();
    Loader::load(params, maps, Ring(shared), warp - traits.consumer_warps);
  } else {
    if constexpr (traits.moves_registers) grow_warpgroup_registers<traits.consumer_registers()>();
    consume<Loop>(params, shared, warp);
  }
}

template <class Loads, class Loop>
Kernel product_kernel_of() {
  return {kernel_traits<Loads, Loop>, reinterpret_cast<const void*>(&product_kernel<Loads, Loop>),
          Loads::is_tma};
}

/// Appends an instance of `product_kernel` for each of the `Loops`. Repeated `push_back` would make GCC 13
/// warn falsely of an overflow.
template <template <class, int, InputForm> class Loader, class Format, class... Loops>
void add_kernels_of(std::vector<Kernel>& kernels) {
  kernels.insert(kernels.end(),
                 {product_kernel_of<Loader<Format, Loops::traits.tokens, Loops::traits.input>, Loops>()...});
}

}  // namespace garfish::detail::gpu
