#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/partial_sums.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/tile_reader.cuh"
#include "cuda/ptx/wgmma.cuh"

// The Hopper kernel for many tokens.
//
// `wgmma` takes only its first operand from registers, so it computes transpose(y) = W * transpose(x): each
// consumer warp converts its own channel tiles, and all share the activations that TMA has put in shared
// memory. A stage is one input tile deep. The last warpgroup gives its registers to the consumers, and two of
// its threads load: one weights, which need not wait for the kernel before, and one activations.
//
// A block takes patch after patch, and the loaders run ahead while the consumers store. Where a cluster
// divides the inputs, it has just one patch, because adding the parts overwrites the ring.

namespace garfish::detail::gpu {

struct BatchTile {
  int tokens;
  int warpgroups;
  int warp_tiles;
  /// Steps converted at a time. Two such bursts are in registers: one being multiplied, one being converted.
  int burst_steps;
  /// 2 leaves room for the next kernel to fill its ring.
  int blocks_per_multiprocessor;
};

template <class FormatType, class ElementType, int RecordSteps, BatchTile Tile>
struct Batch {
  using Element = ElementType;
  using Reader = TileReader<FormatType, Element, RecordSteps>;
  static constexpr int tokens = Tile.tokens;
  static constexpr int octets = tokens / octet_tokens;
  static constexpr int warp_tiles = Tile.warp_tiles;
  static constexpr int burst_steps = Tile.burst_steps;
  static constexpr int consumer_warps = Tile.warpgroups * 4;
  static constexpr int threads = (consumer_warps + 4) * warp_lanes;
  static constexpr int blocks_per_multiprocessor = Tile.blocks_per_multiprocessor;
  static constexpr int box_bytes = tokens * box_inputs * 2;
  static constexpr int box_steps = box_inputs / step_inputs;

  /// Registers are granted in eights.
  static constexpr int launch_registers = 65536 / (threads * blocks_per_multiprocessor) / 8 * 8;
  static constexpr int loader_registers = 32;
  static constexpr int consumer_registers =
      (launch_registers + (launch_registers - loader_registers) / Tile.warpgroups) / 8 * 8;

  using Sums = SumFragment[warp_tiles][octets];

  template <class Function>
  static __device__ __forceinline__ void for_each_patch(const ProductParams& params,
                                                        const Function& function) {
    const int patches = params.schedule.channel_blocks * params.schedule.token_blocks;
    for (int index = cluster_index(); index < patches; index += static_cast<int>(gridDim.x)) {
      function(Patch::at<tokens>(params, index));
    }
  }

  static __device__ __forceinline__ void load_weights(const ProductParams& params, Ring ring) {
    const std::uint64_t policy = l2_policy(params.schedule.token_blocks == 1);
    for_each_patch(params, [&](const Patch& patch) {
      const int bytes = patch.channel_tiles.count * params.weights.tile_bytes;
      const std::byte* from = patch.first_tile(params.weights);
#pragma unroll 1
      for (int left = patch.input_tiles.count; left > 0; --left, ring.advance()) {
        ring.wait_until_empty();
        ring.expect_bytes(bytes);
        copy_bulk(ring.weights(), from, bytes, ring.full_barrier(), policy);
        from += params.weights.input_tile_stride;
      }
    });
  }

  /// TMA writes zeros for tokens and inputs past the end.
  static __device__ __forceinline__ void load_activations(const ProductParams& params, const CUtensorMap* map,
                                                          Ring ring) {
    prefetch_tensor_map(map);
    wait_for_previous_kernel();
    if (params.knob & 1) release_next_kernel();
    for_each_patch(params, [&](const Patch& patch) {
      int input = patch.input_tiles.begin * tile_inputs;
#pragma unroll 1
      for (int left = patch.input_tiles.count; left > 0; --left, ring.advance()) {
        ring.wait_until_empty();
        ring.expect_bytes(tile_inputs / box_inputs * box_bytes);
#pragma unroll
        for (int box = 0; box < tile_inputs / box_inputs; ++box, input += box_inputs) {
          const std::int32_t corner[] = {input, patch.tokens.begin};
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                    ring.activations() + box * box_bytes, map, corner, ring.full_barrier());
        }
      }
    });
  }

  static __device__ __forceinline__ void pin_all(Sums& sums) {
#pragma unroll
    for (auto& tile_sums : sums) {
#pragma unroll
      for (SumFragment& fragment : tile_sums) pin(fragment);
    }
  }

  /// Converts a burst of steps and starts its products.
  static __device__ __forceinline__ void start_burst(Sums& sums, Reader (&readers)[warp_tiles],
                                                     const PackedWeights& weights, const std::byte* tiles,
                                                     std::uint64_t activations, int first_step) {
    WeightFragment fragments[burst_steps][warp_tiles];
#pragma unroll
    for (int step = 0; step < burst_steps; ++step) {
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) {
        readers[tile].fetch(weights, tiles + tile * weights.tile_bytes, first_step + step);
        fragments[step][tile] = readers[tile].rounded_weights(first_step + step);
        pin(fragments[step][tile]);
      }
    }
    wgmma_fence();
#pragma unroll
    for (int step = first_step; step < first_step + burst_steps; ++step) {
      const int offset = step / box_steps * box_bytes + step % box_steps * step_inputs * 2;
#pragma unroll
      for (int tile = 0; tile < warp_tiles; ++tile) {
        wgmma<Element>(sums[tile], fragments[step - first_step][tile],
                       advance_descriptor(activations, offset));
      }
    }
    wgmma_commit();
  }

  /// A warp whose tiles lie past the patch multiplies stale bytes, which reach only sums that it never
  /// stores.
  static __device__ __forceinline__ void multiply(Sums& sums, const ProductParams& params, const Patch& patch,
                                                  Ring& ring, int first_tile) {
    int previous_stage = -1;
    pin_all(sums);
#pragma unroll 1
    for (int left = patch.input_tiles.count; left > 0; --left, ring.advance()) {
      ring.wait_until_full();
      const std::byte* tiles = ring.weights() + first_tile * params.weights.tile_bytes;
      const std::uint64_t activations = swizzled_tile_descriptor(ring.activations());
      Reader readers[warp_tiles];
#pragma unroll
      for (int step = 0; step < tile_steps; step += burst_steps) {
        start_burst(sums, readers, params.weights, tiles, activations, step);
        // The burst before is over: its registers are free, and so is its stage if it was that stage's last.
        wgmma_wait<1>();
        if (step == 0 && previous_stage >= 0) ring.release_unfenced(previous_stage);
      }
      previous_stage = ring.stage();
    }
    wgmma_wait<0>();
    pin_all(sums);
    ring.release_unfenced(previous_stage);
  }

  template <class Function>
  static __device__ __forceinline__ void for_each_tile(const Sums& sums, Range own_tiles,
                                                       const Function& function) {
#pragma unroll
    for (int tile = 0; tile < warp_tiles; ++tile) {
      if (tile < own_tiles.count) function(own_tiles.begin + tile, sums[tile]);
    }
  }

  static __device__ __forceinline__ void consume(const ProductParams& params, Barriers& barriers, int warp) {
    Ring ring(barriers, params.shared);
    for_each_patch(params, [&](const Patch& patch) {
      const int first_tile = warp * warp_tiles;
      const Range own_tiles{first_tile, std::min(int{warp_tiles}, patch.channel_tiles.count - first_tile)};
      prefetch_epilogues(params, patch, own_tiles);
      wait_for_previous_kernel();

      Sums sums = {};
      multiply(sums, params, patch, ring, first_tile);

      if (params.schedule.split > 1) {
        const PartialSums<Element, consumer_warps> partial_sums(params, patch, barriers, 1);
        for_each_tile(sums, own_tiles, [&](int tile, const SumFragment(&tile_sums)[octets]) {
#pragma unroll
          for (int octet = 0; octet < octets; ++octet) partial_sums.send(tile, octet, 0, tile_sums[octet]);
        });
        partial_sums.add_and_store();
      } else if (!(params.knob & 2)) {
        wait_for_copies();
        __syncwarp();
        for_each_tile(sums, own_tiles, [&](int tile, const SumFragment(&tile_sums)[octets]) {
          const TileWriter<Element> writer(params, patch, tile);
#pragma unroll
          for (int octet = 0; octet < octets; ++octet) writer.store(octet, tile_sums[octet]);
        });
        __syncwarp();  // The next patch's epilogues overwrite these.
      }
    });
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::blocks_per_multiprocessor)
    batch_kernel(const __grid_constant__ ProductParams params,
                 const __grid_constant__ CUtensorMap activations) {
  __shared__ Barriers barriers;
  barriers.initialize(2, Config::consumer_warps);
  if (!(params.knob & 1)) release_next_kernel();
  if (!params.weights.settled) wait_for_previous_kernel();

  const int warp = warp_index();
  if (warp < Config::consumer_warps) {
    grow_warpgroup_registers<Config::consumer_registers>();
    Config::consume(params, barriers, warp);
  } else {
    shrink_warpgroup_registers<Config::loader_registers>();
    if (lane_index() != 0) return;
    const Ring ring(barriers, params.shared);
    if (warp == Config::consumer_warps) Config::load_weights(params, ring);
    if (warp == Config::consumer_warps + 1) Config::load_activations(params, &activations, ring);
  }
}

}  // namespace garfish::detail::gpu
