#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cuda/kernels/lane_outputs.cuh"

// The general epilogue, for any `Finish` and any y. Every product kernel contains a copy, so it is kept
// small: one loop over a few octets at a time, where the other epilogues are fully unrolled.

namespace garfish::detail::gpu {

/// A lane's outputs for a few octets.
template <class Element, int Octets>
class OutputBatch {
 public:
  /// Takes the accumulators from `octet` on. Registers cannot be indexed, so each choice is a branch.
  template <int All, int First = 0>
  __device__ __forceinline__ void take(const Accumulator (&accumulators)[All], int octet,
                                       const LaneOutputs& lane, float alpha) {
    if constexpr (First + Octets < All) {
      if (octet != First) {
        take<All, First + Octets>(accumulators, octet, lane, alpha);
        return;
      }
    }
#pragma unroll
    for (int index = 0; index < Octets; ++index) {
      // A last batch that is short repeats its last octet, for tokens that are never stored.
      Accumulator sums = accumulators[std::min(First + index, All - 1)];
      // Otherwise the compiler would merge the branches, and select every value from all of them.
      if constexpr (Octets < All) asm volatile("" : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w));
      const Accumulator outputs = lane.outputs(sums, alpha);
      evens_[2 * index] = outputs.x;
      evens_[2 * index + 1] = outputs.y;
      odds_[2 * index] = outputs.z;
      odds_[2 * index + 1] = outputs.w;
    }
  }

  /// Finishes and stores the even channel, and then the odd one unless a gate has used it up.
  __device__ __forceinline__ void store(const Destination& y, const LaneOutputs& lane, int token) {
    const Finish& finish = y.finish;
    int column = finish.even_column(lane.pair, y.columns);
#pragma unroll 1
    for (int channels = finish.halves == Halves::gated ? 1 : 2; channels > 0; --channels) {
      if (finish.activates()) finish.activate(evens_);
#pragma unroll
      for (int index = 0; index < count && finish.halves == Halves::gated; ++index)
        evens_[index] *= finish.factor_of(odds_[index]);
      store_evens(y, lane.column(y, column, token));
#pragma unroll
      for (int index = 0; index < count; ++index) evens_[index] = odds_[index];
      column = finish.odd_column(lane.pair, y.columns);
    }
  }

 private:
  static constexpr int count = 2 * Octets;

  __device__ __forceinline__ void store_evens(const Destination& y, const LaneColumn& column) {
    if (y.is_f32) {
      add_residual_and_store<Element, float>(y, column, evens_);
      return;
    }
    std::uint16_t rounded[count];
#pragma unroll
    for (int index = 0; index < count; ++index) rounded[index] = Element::from(evens_[index]).bits;
    add_residual_and_store<Element, std::uint16_t>(y, column, rounded);
  }

  float evens_[count];
  float odds_[count];
};

/// `token` is the accumulators' first token, counted from the start of the patch. Only the first `tokens` of
/// their tokens can exist.
template <class Element, int Octets>
__device__ __forceinline__ void finish_and_store(const Destination& y, const LaneOutputs& lane, int token,
                                                 const Accumulator (&accumulators)[Octets],
                                                 int tokens = Octets * octet_tokens) {
  // Larger batches spend less on branches, but take more registers and code.
  constexpr int batch_octets = Octets >= 16 ? 4 : std::gcd(Octets, 2);
#pragma unroll 1
  for (int octet = 0; octet < Octets && octet * octet_tokens < tokens; octet += batch_octets) {
    OutputBatch<Element, batch_octets> batch;
    batch.take(accumulators, octet, lane, y.alpha);
    batch.store(y, lane, token + octet * octet_tokens);
  }
}

}  // namespace garfish::detail::gpu
