// The sm_90a kernels for experts of the format GARFISH_FORMAT.

#include "cuda/kernels/mma_loop.cuh"
#include "cuda/kernels/routed/block_scaled_loop.cuh"
#include "cuda/kernels/routed/fitted_loop.cuh"
#include "cuda/kernels/routed/routed_kernel.cuh"
#include "cuda/kernels/wgmma_fp8_loop.cuh"
#include "cuda/kernels/wgmma_loop.cuh"

namespace garfish::detail::gpu {
namespace {

/// `Widths` are the narrower widths of its `FittedLoop`.
template <class Format, class Element, RecordKind Records, WgmmaTile Tile, int... Widths>
Kernel batch_kernel() {
  constexpr WgmmaTile tile{Tile.tokens, Tile.warpgroups, 1, Tile.blocks, /*ends_each_stage=*/true};
  return routed_kernel_of<TmaWeights<Format>,
                          FittedLoop<WgmmaLoop<Format, Element, Records, tile>,
                                     WgmmaLoop<Format, Element, Records, tile.narrowed(Widths)>...>>();
}

template <class Format, class Element, WgmmaTile Tile, int... Widths>
Kernel fp8_kernel() {
  return routed_kernel_of<TmaWeights<Format>,
                          FittedLoop<WgmmaFp8Loop<Format, Element, Tile>,
                                     WgmmaFp8Loop<Format, Element, Tile.narrowed(Widths)>...>>();
}

template <class Format, class Element, RecordKind Records>
void add_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back(routed_kernel_of<TmaWeights<Format>,
                                     MmaLoop<Format, Element, Records, 8, InputForm{}, Patches::many>>());
  // Dense tiles are so large that more warpgroups would leave the ring too short.
  constexpr bool is_dense = Format::bits == 16;
  kernels.push_back(batch_kernel<Format, Element, Records,
                                 WgmmaTile{.tokens = 64, .warpgroups = is_dense ? 2 : 4}, 16, 32, 48>());
  kernels.push_back(
      batch_kernel<Format, Element, Records, WgmmaTile{.tokens = 160, .warpgroups = is_dense ? 2 : 3}, 32, 64,
                   96, 128>());
}

template <class Format, class Element>
void add_all_kernels(std::vector<Kernel>& kernels) {
  add_kernels<Format, Element, symmetric_records>(kernels);
  if constexpr (is_integer<Format>) {
    add_kernels<Format, Element, coarse_records>(kernels);
    add_kernels<Format, Element, fine_records>(kernels);
  }
  if constexpr (std::is_same_v<Format, Int4> || std::is_same_v<Format, Fp8>)
    kernels.push_back(fp8_kernel<Format, Element, WgmmaTile{.tokens = 96, .warpgroups = 3}, 32, 64>());
  if constexpr (std::is_same_v<Format, Fp8>) {
    // With few rows, 4-bit weights are multiplied as fast in 16 bits.
    kernels.push_back(
        fp8_kernel<Format, Element, WgmmaTile{.tokens = 32, .warpgroups = 2, .blocks = 2}, 16>());
    kernels.push_back(routed_kernel_of<TmaWeights<Format>, BlockScaledLoop<Element>>());
  }
}

}  // namespace

template <>
std::vector<Kernel> routed_hopper_kernels<GARFISH_FORMAT>() {
  std::vector<Kernel> kernels;
  add_all_kernels<GARFISH_FORMAT, Half>(kernels);
  add_all_kernels<GARFISH_FORMAT, BFloat16>(kernels);
  return kernels;
}

}  // namespace garfish::detail::gpu
