#pragma once

#include <cstdint>

#include "cuda/kernels/batch_tile.cuh"
#include "cuda/kernels/fp8_reader.cuh"

namespace garfish::detail::gpu {

/// The batch kernel's main loop for FP8 activations. Tensor cores keep only about 14 bits of such sums, so
/// each tile's product is added to the true sums apart, and that addition applies the scales. While one
/// warpgroup adds, the tensor cores work for another. Each half of a tile is converted while the half before
/// is multiplied.
template <class Format, class Element, RecordKind /*Records*/, BatchTile Tile>
class Fp8Loop {
 public:
  static constexpr InputKind input = InputKind::fp8;
  using Sums = SumFragment[Tile.warp_tiles][Tile.octets()];

  __device__ __forceinline__ Fp8Loop(const ProductParams& params, const WarpShare& share)
      : params_(params), share_(share) {}

  __device__ __forceinline__ void multiply(Sums& sums, Ring& ring, int input_tiles) const {
    int left = input_tiles - share_.row;
    if (left <= 0) return;
    ring.wait_for_weights();
    Reader reader = read(ring, 0);
    HalfTile first_half = convert(reader, 0);
    bool releases = false;
#pragma unroll 1
    while (left > 0) {
      left -= params_.schedule.stage_rows;
      Ring next_stage = ring;
      next_stage.advance();
      ring.wait_for_activations();
      // This needs no fence. Every load from that stage has fed a sum.
      if (releases) ptx::mbarrier_arrive(ring.previous_empty_barrier());
      releases = ring.shared().arrives();
#pragma unroll
      for (int tile = 0; tile + 1 < Tile.warp_tiles; ++tile)
        multiply_tile(sums[tile], ring, reader, first_half, [&] { return read(ring, tile + 1); });
      // Not while a product runs: the compiler would not guard its registers across this loop. After the last
      // stage, what is read ahead is never used.
      if (left > 0) next_stage.wait_for_weights();
      multiply_tile(sums[Tile.warp_tiles - 1], ring, reader, first_half, [&] { return read(next_stage, 0); });
      ring.advance();
    }
    ring.release_previous();
  }

 private:
  /// The tokens are multiplied in parts, so that the product needs fewer registers than the sums.
  static constexpr int parts = Tile.tokens > 128 ? 2 : 1;
  static constexpr int part_octets = Tile.octets() / parts;
  using Reader = Fp8Reader<Format, Element>;
  using TileSums = SumFragment[Tile.octets()];
  using Product = SumFragment[part_octets];

  [[nodiscard]] __device__ __forceinline__ Reader read(const Ring& ring, int tile) const {
    return {params_.weights, ring.tile(params_.weights, share_.row, share_.first_tile + tile)};
  }

  static __device__ __forceinline__ HalfTile convert(const Reader& reader, int index) {
    HalfTile half = reader.half(index);
#pragma unroll
    for (WeightFragment& fragment : half.steps) pin(fragment);
    return half;
  }

  /// Leaves `reader` and `first_half` as those of the next tile.
  template <class ReadNext>
  __device__ __forceinline__ void multiply_tile(TileSums& sums, const Ring& ring, Reader& reader,
                                                HalfTile& first_half, const ReadNext& read_next) const {
    const float2 scales = reader.scales();
    HalfTile second_half{};
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const std::uint64_t activations =
          advance_descriptor(swizzled_tile_descriptor(ring.activations(share_.row)),
                             part * part_octets * octet_tokens * box_row_bytes);
      Product product;
      start<Accumulate::no>(product, first_half, activations);
      if (part == 0) second_half = convert(reader, 1);
      start<Accumulate::yes>(product, second_half, advance_descriptor(activations, box_row_bytes / 2));
      if (part + 1 == parts) {
        reader = read_next();
        wgmma_wait<1>();
        first_half = convert(reader, 0);
      }
      finish(product, ring, part * part_octets);
      add_scaled(sums, product, scales, part * part_octets);
    }
  }

  template <Accumulate Adds>
  static __device__ __forceinline__ void start(Product& product, const HalfTile& weights,
                                               std::uint64_t activations) {
    wgmma_fence();
    wgmma<E4m3, Adds>(product, weights.steps[0], activations);
    wgmma<E4m3>(product, weights.steps[1], advance_descriptor(activations, step_bytes));
    wgmma_commit();
  }

  /// Each branch waits for itself, which keeps the compiler from moving the wait above the conversion.
  __device__ __forceinline__ void finish(Product& product, const Ring& ring, int first_octet) const {
    if (params_.x.group_scales == nullptr) {
      wgmma_wait<0>();
      pin(product);
      return;
    }
    const float2* scales = reinterpret_cast<const float2*>(ring.input_factors(share_.row)) + lane_index() % 4;
    wgmma_wait<0>();
    pin(product);
#pragma unroll
    for (int octet = 0; octet < part_octets; ++octet)
      scale_tokens(product[octet], scales[(first_octet + octet) * 4]);
  }

  static __device__ __forceinline__ void add_scaled(TileSums& sums, const Product& product, float2 channels,
                                                    int first_octet) {
#pragma unroll
    for (int octet = 0; octet < part_octets; ++octet) {
      const SumFragment& more = product[octet];
      SumFragment& sum = sums[first_octet + octet];
      sum = {fmaf(more.x, channels.x, sum.x), fmaf(more.y, channels.x, sum.y),
             fmaf(more.z, channels.y, sum.z), fmaf(more.w, channels.y, sum.w)};
    }
  }

  const ProductParams& params_;
  const WarpShare& share_;
};

}  // namespace garfish::detail::gpu
