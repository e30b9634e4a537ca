#pragma once

#include <numeric>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/routed/row_loader.cuh"
#include "cuda/kernels/routed/scheduler.cuh"
#include "cuda/kernels/routed/weight_loaders.cuh"

// One projection of all experts. It has the ring, the main loops and the finish of `product_kernel`, but its
// patches depend on the routing, which only the GPU knows. So it is a persistent kernel, and a scheduler warp
// in each block works out the patches for the other warps.

namespace garfish::detail::gpu {

/// One scheduler, one warp that loads weights, and two that load rows.
inline constexpr int routed_loader_warps = 4;

template <class Weights, class Loop>
inline constexpr LoopTraits routed_traits = [] {
  LoopTraits traits = Loop::traits;
  traits.loader_warps = routed_loader_warps;
  traits.moves_registers = Weights::is_hopper;
  if (!Weights::is_hopper) traits.blocks_per_multiprocessor = 1;  // Two would leave too few registers.
  return traits;
}();

/// Stores consecutive octets of a tile, as far as the patch has rows. The rows of y are aligned, and there is
/// no residual.
template <class Element, int Octets>
__device__ __forceinline__ void store_rows(const Destination& y, const LaneOutputs& lane, int token, int rows,
                                           const Accumulator (&accumulators)[Octets]) {
  constexpr int batch = std::gcd(Octets, Octets > 8 ? 4 : 2);
  const auto for_each_batch = [&](const auto& store) {
#pragma unroll
    for (int octet = 0; octet < Octets; octet += batch) {
      if (token + octet * octet_tokens >= rows) return;
      store(token + octet * octet_tokens, reinterpret_cast<const Accumulator(&)[batch]>(accumulators[octet]));
    }
  };
  if (y.path == StorePath::pairs) {
    for_each_batch([&](int first, const auto& sums) {
      std::uint32_t pairs[2 * batch];
      round_pairs<Element>(pairs, lane, y.alpha, sums);
      store_column<std::uint16_t>(y, lane.column(y, 2 * lane.pair, first), pairs);
    });
  } else if (y.path == StorePath::sigmoid_gate) {
    for_each_batch([&](int first, const auto& sums) { store_gated<Element>(y, lane, first, sums); });
  } else {
    __builtin_assume(!y.is_f32 && y.finish.residual.data == nullptr);
    finish_and_store<Element>(y, lane, token, accumulators, rows - token);
  }
}

template <class Loop>
__device__ __forceinline__ void compute(const RoutedParams& params, const PatchQueue& queue,
                                        const Patch& patch, Ring& ring, int warp) {
  const ProductParams& product = params.product;
  const Loop loop(product, patch, warp);
  const WarpShare& share = loop.share();
  wait_for_previous_kernel();
  const auto source_of = [&](int row) { return queue.sources()[row]; };
  WarpTokenFactors<Loop::traits.tokens, decltype(source_of)> token_factors(product.y.factors, patch,
                                                                           source_of);
  Accumulator accumulators[Loop::traits.warp_tiles][Loop::traits.tokens / octet_tokens] = {};
  loop.multiply(accumulators, ring);
  token_factors.apply(accumulators);

  const auto store = [&](int tile, int first_octet, const auto& sums) {
    store_rows<typename Loop::Element>(product.y, LaneOutputs(queue.epilogue_pairs(), patch, tile),
                                       first_octet * octet_tokens, patch.tokens.count, sums);
  };
  if constexpr (divides_inputs(Loop::traits)) {
    if (product.schedule.stage_depth > 1) {
      add_partial_sums<Loop::traits.consumer_warps>(product, ring.shared(), patch, warp, share, accumulators,
                                                    store);
      return;
    }
  }
#pragma unroll
  for (int tile = 0; tile < Loop::traits.warp_tiles; ++tile) {
    if (tile < share.tiles.count) store(share.tiles.begin + tile, 0, accumulators[tile]);
  }
}

template <class Loop>
__device__ __forceinline__ void consume(const RoutedParams& params, PatchQueue queue, Ring ring, int warp) {
  queue.for_each([&](const RoutedPatch& routed) {
    const Patch patch{{routed.channel_tiles.begin, uniform(routed.channel_tiles.count)},
                      {0, params.input_tiles},
                      {routed.rows.begin, uniform(routed.rows.count)}};
    if constexpr (Loop::traits.has_token_rows) {
      wait_for_previous_kernel();
      Loop(params.product, patch, warp).run(ring, queue.epilogue_pairs(), queue.sources());
    } else {
      compute<Loop>(params, queue, patch, ring, warp);
    }
    queue.release();
  });
}

template <class Weights, class Loop>
__global__ void __launch_bounds__(routed_traits<Weights, Loop>.threads(),
                                  routed_traits<Weights, Loop>.blocks_per_multiprocessor)
    routed_kernel(const __grid_constant__ RoutedParams params, const __grid_constant__ RoutedMaps maps) {
  constexpr LoopTraits traits = routed_traits<Weights, Loop>;
  using Rows = RowLoader<traits>;
  static_assert(2 + Rows::warps == routed_loader_warps);
  constexpr int scheduler_warp = traits.consumer_warps;
  constexpr int weights_warp = scheduler_warp + 1;
  const int warp = warp_index();
  if (warp == scheduler_warp && !params.is_sorted) prefetch(params.routes.given.ids.data);
  const SharedMemory shared(params.product.shared);
  const PatchQueue queue(shared, params.queue);
  if (threadIdx.x == traits.threads() - 1) queue.initialize(traits.consumer_warps);
  shared.initialize_barriers(warp, Weights::arrivals, Rows::threads, traits.consumer_warps);

  if (warp >= scheduler_warp) {
    if constexpr (traits.moves_registers) shrink_warpgroup_registers<traits.loader_registers()>();
    if (warp == scheduler_warp) {
      if (params.is_up) wait_for_previous_kernel();
      Scheduler<traits.tokens>(params, queue).run();
    } else if (warp == weights_warp) {
      Weights::load(params, maps, queue, Ring(shared));
    } else {
      Rows(params, maps, static_cast<int>(threadIdx.x) - (weights_warp + 1) * warp_lanes)
          .load(queue, Ring(shared));
    }
  } else {
    if constexpr (traits.moves_registers) grow_warpgroup_registers<traits.consumer_registers()>();
    consume<Loop>(params, queue, Ring(shared), warp);
  }
}

template <class Weights, class Loop>
Kernel routed_kernel_of() {
  return {routed_traits<Weights, Loop>, reinterpret_cast<const void*>(&routed_kernel<Weights, Loop>)};
}

}  // namespace garfish::detail::gpu
