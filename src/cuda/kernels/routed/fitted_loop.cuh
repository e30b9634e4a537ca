#pragma once

#include <array>

#include "cuda/kernels/wgmma_tile.cuh"

namespace garfish::detail::gpu {

/// A `wgmma` loop of several widths, which multiplies each patch with the narrowest that holds its rows.
/// Experts get different numbers of rows, and the host cannot know them. The width does not change the order
/// of any sum.
template <class Widest, class... Narrower>
class FittedLoop {
 public:
  using Element = typename Widest::Element;
  using Accumulators = typename Widest::Accumulators;
  static constexpr LoopTraits traits = [] {
    constexpr std::array widths{Narrower::traits.tokens...};
    LoopTraits fitted = Widest::traits;
    fitted.least_tokens = widths.front();
    fitted.token_step = fitted.tokens - widths.back();
    return fitted;
  }();

  __device__ __forceinline__ FittedLoop(const ProductParams& params, const Patch& patch, int warp)
      : params_(params), patch_(patch), warp_(warp), widest_(params, patch, warp) {}

  [[nodiscard]] __device__ __forceinline__ const WarpShare& share() const { return widest_.share(); }

  __device__ __forceinline__ void multiply(Accumulators& accumulators, Ring& ring) const {
    if (!(multiply_if_enough<Narrower>(accumulators, ring) || ...)) widest_.multiply(accumulators, ring);
  }

 private:
  static_assert(traits.warp_tiles == 1, "a narrower loop takes the first of a warp's accumulators");

  template <class Loop>
  __device__ __forceinline__ bool multiply_if_enough(Accumulators& accumulators, Ring& ring) const {
    if (patch_.tokens.count > Loop::traits.tokens) return false;
    Loop(params_, patch_, warp_).multiply(reinterpret_cast<typename Loop::Accumulators&>(accumulators), ring);
    return true;
  }

  const ProductParams& params_;
  const Patch& patch_;
  int warp_;
  Widest widest_;
};

}  // namespace garfish::detail::gpu
