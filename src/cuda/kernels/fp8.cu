// The sm_90a kernels that multiply the format GARFISH_FORMAT by FP8 activations.

#include "cuda/kernels/product_kernel.cuh"
#include "cuda/kernels/tma_loader.cuh"
#include "cuda/kernels/wgmma_fp8_loop.cuh"
#include "cuda/kernels/wgmma_loop.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element, WgmmaTile... Shapes>
void add_wgmma_kernels(std::vector<Kernel>& kernels) {
  add_kernels_of<TmaLoader, Format, WgmmaFp8Loop<Format, Element, Shapes>...>(kernels);
}

template <class Element, WgmmaTile... Shapes>
void add_rounding_kernels(std::vector<Kernel>& kernels) {
  add_kernels_of<TmaLoader, Int4, WgmmaLoop<Int4, Element, point_records, Shapes, E4m3>...>(kernels);
}

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  add_wgmma_kernels<Format, Element, WgmmaTile{.tokens = 64, .warpgroups = 3},
                    WgmmaTile{.tokens = 96, .warpgroups = 3}, WgmmaTile{.tokens = 128, .warpgroups = 2},
                    WgmmaTile{.tokens = 192, .warpgroups = 2}, WgmmaTile{.tokens = 256, .warpgroups = 2}>(
      kernels);
  if constexpr (is_row_major<Format>) {  // For FP8 weights, cuBLASLt covers the gaps between widths.
    add_wgmma_kernels<Format, Element, WgmmaTile{.tokens = 16, .warpgroups = 2, .blocks = 2},
                      WgmmaTile{.tokens = 32, .warpgroups = 2, .blocks = 2},
                      WgmmaTile{.tokens = 64, .warpgroups = 2}, WgmmaTile{.tokens = 104, .warpgroups = 2},
                      WgmmaTile{.tokens = 160, .warpgroups = 2}, WgmmaTile{.tokens = 208, .warpgroups = 2}>(
        kernels);
  } else {  // With fewer tokens, 4-bit weights are multiplied as fast in 16 bits.
    add_wgmma_kernels<Format, Element, WgmmaTile{.tokens = 48, .warpgroups = 4},
                      WgmmaTile{.tokens = 128, .warpgroups = 2, .warp_tiles = 2}>(kernels);
    add_rounding_kernels<Element, WgmmaTile{.tokens = 128, .warpgroups = 2},
                         WgmmaTile{.tokens = 160, .warpgroups = 2}, WgmmaTile{.tokens = 192, .warpgroups = 2},
                         WgmmaTile{.tokens = 224, .warpgroups = 2}, WgmmaTile{.tokens = 256, .warpgroups = 2},
                         WgmmaTile{.tokens = 104, .warpgroups = 3}, WgmmaTile{.tokens = 128, .warpgroups = 3},
                         WgmmaTile{.tokens = 160, .warpgroups = 3}>(kernels);
  }
}

}  // namespace

template <>
std::vector<Kernel> fp8_kernels<GARFISH_FORMAT>() {
  std::vector<Kernel> kernels;
  add_kernels<GARFISH_FORMAT, Half>(kernels);
  add_kernels<GARFISH_FORMAT, BFloat16>(kernels);
  return kernels;
}

}  // namespace garfish::detail::gpu
