#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cuda/kernels/readers.cuh"
#include "cuda/kernels/rounding_reader.cuh"
#include "cuda/kernels/wgmma_tile.cuh"

namespace garfish::detail::gpu {

/// Hopper's main loop for many tokens. Weights are scaled as they are converted, so tensor cores add straight
/// to the accumulators, and one burst of steps is converted while the burst before is multiplied. `Operand`
/// is the type that they multiply, which only `WeightType::int4_fast` allows to be `E4m3`.
template <class Format, class ElementType, RecordKind Records, WgmmaTile Tile, class Operand = ElementType>
class WgmmaLoop : public WgmmaShare<Tile> {
  using Share = WgmmaShare<Tile>;
  static constexpr bool in_fp8 = std::is_same_v<Operand, E4m3>;

 public:
  using Element = ElementType;
  static constexpr LoopTraits traits =
      Tile.traits(Element::dtype, {in_fp8 ? Encoding::interleaved_fp8 : Encoding::floats}, Records,
                  /*rounds_weights=*/in_fp8);
  static_assert(Tile.warp_tiles == 1);
  using Accumulators = Accumulator[1][Tile.octets()];

  using Share::Share;

  __device__ __forceinline__ void multiply(Accumulators& accumulators, Ring& ring) const {
    const int input_tiles = Share::take_part(ring);
    // Zero points are common enough for a loop of their own, though not for kernels of their own.
    if constexpr (std::is_same_v<Format, Int4> && Records == coarse_records) {
      if (params().weights.zero_kind == ZeroKind::point) {
        drain_ring<point_records>(accumulators, ring, input_tiles);
        return;
      }
    }
    drain_ring<Records>(accumulators, ring, input_tiles);
    if constexpr (in_fp8) {
      constexpr float factor = RoundingReader<Element>::sum_factor;
#pragma unroll
      for (Accumulator& octet : accumulators[0]) scale_tokens(octet, {factor, factor});
    }
  }

 private:
  using Share::depth;
  using Share::params;
  using Share::stage_depth;
  using Share::tile_in;
  static constexpr int steps = tile_boxes(traits.input) * box_steps;
  template <RecordKind Kind>
  using Reader = std::conditional_t<in_fp8, RoundingReader<Element>, TileReader<Format, Element, Kind>>;

  /// The steps in a burst, which are converted together. Two bursts are in registers at once. Where
  /// converting takes longer than multiplying, shorter bursts overlap the two better.
  static constexpr int burst_steps_of(RecordKind kind) {
    const bool is_slow_to_convert =
        std::is_same_v<Format, Int4> && kind != fine_records && (kind.points || is_half<Element>);
    return is_slow_to_convert && Tile.tokens <= 64 ? 2 : steps / 2;
  }

  template <RecordKind Kind>
  __device__ __forceinline__ void drain_ring(Accumulators& accumulators, Ring& ring, int input_tiles) const {
    constexpr int burst_steps = burst_steps_of(Kind);
    Reader<Kind> reader;
    // Releasing a stage needs no fence here. Every load from it has fed a product that has finished.
    std::uint64_t* previous_stage = ring.empty_barrier();
    bool releases = false;
    pin(accumulators[0]);
#pragma unroll 1
    for (int left = input_tiles; left > depth(); left -= stage_depth(), ring.advance()) {
      ring.wait_for_weights();
      reader.fetch(params().weights, lane_, tile_in(ring, 0), 0);
      ring.wait_for_activations();
#pragma unroll
      for (int step = 0; step < steps; step += burst_steps) {
        start_burst<Kind>(accumulators, reader, ring, step);
        // After this wait the previous burst has finished. Its registers are free, and so is its stage if it
        // was that stage's last burst.
        if (!Tile.ends_each_stage || (step > 0 && step + burst_steps < steps)) wgmma_wait<1>();
        if (step == 0 && releases) ptx::mbarrier_arrive(previous_stage);
      }
      previous_stage = ring.empty_barrier();
      releases = ring.shared().arrives();
      if constexpr (Tile.ends_each_stage) {
        wgmma_wait<0>();
        if (std::exchange(releases, false)) ptx::mbarrier_arrive(previous_stage);
      }
    }
    wgmma_wait<0>();
    pin(accumulators[0]);
    if (releases) ptx::mbarrier_arrive(previous_stage);
  }

  /// Converts a burst of steps, the first of which is fetched already, and starts its products.
  template <RecordKind Kind>
  __device__ __forceinline__ void start_burst(Accumulators& accumulators, Reader<Kind>& reader,
                                              const Ring& ring, int first_step) const {
    constexpr int burst_steps = burst_steps_of(Kind);
    WeightFragment fragments[burst_steps];
#pragma unroll
    for (int step = 0; step < burst_steps; ++step) {
      fragments[step] = reader.rounded_weights(first_step + step);
      pin(fragments[step]);
      if (first_step + step + 1 < steps)
        reader.fetch(params().weights, lane_, tile_in(ring, 0), first_step + step + 1);
    }
    const std::uint64_t activations = swizzled_tile_descriptor(ring.activations(depth()));
    wgmma_fence();
#pragma unroll
    for (int step = first_step; step < first_step + burst_steps; ++step) {
      const int offset = step / box_steps * Tile.box_tokens * box_row_bytes + step % box_steps * step_bytes;
      wgmma<Operand>(accumulators[0], fragments[step - first_step], advance_descriptor(activations, offset));
    }
    wgmma_commit();
  }

  LaneOffsets lane_;
};

}  // namespace garfish::detail::gpu
