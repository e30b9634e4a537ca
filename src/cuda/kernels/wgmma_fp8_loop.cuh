#pragma once

#include <cstdint>

#include "cuda/kernels/fp8_reader.cuh"
#include "cuda/kernels/wgmma_tile.cuh"

namespace garfish::detail::gpu {

/// The main loop for FP8 activations. Tensor cores keep only about 14 bits of such sums, so each input tile's
/// product goes to separate registers. FMAs then add it to the f32 accumulators, and apply the scales. While
/// one warpgroup adds, the tensor cores work for another. Each half of a tile is converted while the half
/// before is multiplied.
template <class Format, class ElementType, WgmmaTile Tile>
class WgmmaFp8Loop : public WgmmaShare<Tile> {
  using Share = WgmmaShare<Tile>;

 public:
  using Element = ElementType;
  static constexpr LoopTraits traits = Tile.traits(
      Element::dtype, {is_row_major<Format> ? Encoding::fp8 : Encoding::interleaved_fp8}, coarse_records);
  using Accumulators = Accumulator[Tile.warp_tiles][Tile.octets()];

  using Share::Share;

  __device__ __forceinline__ void multiply(Accumulators& accumulators, Ring& ring) const {
    int left = Share::take_part(ring) - depth();
    if (left <= 0) return;
    ring.wait_for_weights();
    Reader reader = read(ring, 0);
    HalfTile first_half = convert(reader, 0);
    bool releases = false;
#pragma unroll 1
    while (left > 0) {
      left -= stage_depth();
      Ring next_stage = ring;
      next_stage.advance();
      ring.wait_for_activations();
      // Releasing the previous stage needs no fence, since every load from it has already fed a sum.
      if (releases) ptx::mbarrier_arrive(ring.previous_empty_barrier());
      releases = ring.shared().arrives();
#pragma unroll
      for (int tile = 0; tile + 1 < Tile.warp_tiles; ++tile)
        multiply_tile(accumulators[tile], ring, reader, first_half, [&] { return read(ring, tile + 1); });
      // This wait must not come while a `wgmma` is running: the compiler would not protect its registers
      // across the polling loop. After the last stage, what is read ahead is never used.
      if (left > 0) next_stage.wait_for_weights();
      multiply_tile(accumulators[Tile.warp_tiles - 1], ring, reader, first_half,
                    [&] { return read(next_stage, 0); });
      ring.advance();
    }
    ring.release_previous();
  }

 private:
  using Share::depth;
  using Share::params;
  using Share::stage_depth;
  using Share::tile_in;

  /// The tokens are multiplied in parts, so that the product needs fewer registers than the accumulators.
  static constexpr int parts = Tile.tokens > 128 ? 2 : 1;
  static constexpr int part_octets = Tile.octets() / parts;
  using Reader = Fp8Reader<Format, Element>;
  using TileAccumulators = Accumulator[Tile.octets()];
  using TileProduct = Accumulator[part_octets];

  [[nodiscard]] __device__ __forceinline__ Reader read(const Ring& ring, int tile) const {
    return {params().weights, tile_in(ring, tile)};
  }

  static __device__ __forceinline__ HalfTile convert(const Reader& reader, int index) {
    HalfTile half = reader.half(index);
#pragma unroll
    for (WeightFragment& fragment : half.steps) pin(fragment);
    return half;
  }

  /// Leaves `reader` and `first_half` as those of the next tile.
  template <class ReadNext>
  __device__ __forceinline__ void multiply_tile(TileAccumulators& accumulators, const Ring& ring,
                                                Reader& reader, HalfTile& first_half,
                                                const ReadNext& read_next) const {
    const float2 scales = reader.scales();
    HalfTile second_half{};
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const std::uint64_t activations =
          advance_descriptor(swizzled_tile_descriptor(ring.activations(depth())),
                             part * part_octets * octet_tokens * box_row_bytes);
      TileProduct product;
      start<Accumulate::no>(product, first_half, activations);
      if (part == 0) second_half = convert(reader, 1);
      start<Accumulate::yes>(product, second_half, advance_descriptor(activations, box_row_bytes / 2));
      if (part + 1 == parts) {
        reader = read_next();
        wgmma_wait<1>();
        first_half = convert(reader, 0);
      }
      finish(product, ring, part * part_octets);
      add_scaled(accumulators, product, scales, part * part_octets);
    }
  }

  template <Accumulate Adds>
  static __device__ __forceinline__ void start(TileProduct& product, const HalfTile& weights,
                                               std::uint64_t activations) {
    wgmma_fence();
    wgmma<E4m3, Adds>(product, weights.steps[0], activations);
    wgmma<E4m3>(product, weights.steps[1], advance_descriptor(activations, step_bytes));
    wgmma_commit();
  }

  /// Waits for the product, and applies any group scales of the activations. Each branch has a wait of its
  /// own, which keeps the compiler from moving the wait above the conversion.
  __device__ __forceinline__ void finish(TileProduct& product, const Ring& ring, int first_octet) const {
    if (params().x.group_scales == nullptr) {
      wgmma_wait<0>();
      pin(product);
      return;
    }
    const float2* scales = reinterpret_cast<const float2*>(ring.input_factors(depth())) + lane_index() % 4;
    wgmma_wait<0>();
    pin(product);
#pragma unroll
    for (int octet = 0; octet < part_octets; ++octet)
      scale_tokens(product[octet], scales[(first_octet + octet) * 4]);
  }

  static __device__ __forceinline__ void add_scaled(TileAccumulators& accumulators,
                                                    const TileProduct& product, float2 channels,
                                                    int first_octet) {
#pragma unroll
    for (int octet = 0; octet < part_octets; ++octet) {
      const Accumulator& more = product[octet];
      Accumulator& sum = accumulators[first_octet + octet];
      sum = {fmaf(more.x, channels.x, sum.x), fmaf(more.y, channels.x, sum.y),
             fmaf(more.z, channels.y, sum.z), fmaf(more.w, channels.y, sum.w)};
    }
  }
};

}  // namespace garfish::detail::gpu
