// The sm_90a kernels that multiply the format GARFISH_FORMAT by 16-bit activations.

#include "cuda/kernels/mma_loop.cuh"
#include "cuda/kernels/product_kernel.cuh"
#include "cuda/kernels/tma_loader.cuh"
#include "cuda/kernels/wgmma_loop.cuh"

namespace garfish::detail::gpu {
namespace {

/// The commoner a scheme is, the more of the library's size and build time it gets.
enum class Tiles { few, many, all };

template <class Format, class Element, RecordKind Records, WgmmaTile... Shapes>
void add_wgmma_kernels(std::vector<Kernel>& kernels) {
  add_kernels_of<TmaLoader, Format, WgmmaLoop<Format, Element, Records, Shapes>...>(kernels);
}

template <class Format, class Element, RecordKind Records, Tiles Count>
void add_kernels(std::vector<Kernel>& kernels) {
  add_kernels_of<TmaLoader, Format, MmaLoop<Format, Element, Records, 8>>(kernels);
  if constexpr (std::is_same_v<Format, Int4>) {
    constexpr InputForm pre_scaling{.applies_pre_scale = true};
    add_kernels_of<TmaLoader, Format, MmaLoop<Format, Element, Records, 8, pre_scaling>,
                   MmaLoop<Format, Element, Records, 16, pre_scaling>>(kernels);
  }
  add_wgmma_kernels<Format, Element, Records, WgmmaTile{.tokens = 16, .warpgroups = 2, .blocks = 2},
                    WgmmaTile{.tokens = 32, .warpgroups = 2, .blocks = 2},
                    WgmmaTile{.tokens = 64, .warpgroups = 2, .blocks = 2},
                    WgmmaTile{.tokens = 128, .warpgroups = 2}, WgmmaTile{.tokens = 256, .warpgroups = 2}>(
      kernels);
  if constexpr (Count >= Tiles::many || std::is_same_v<Format, Dense>)
    add_wgmma_kernels<Format, Element, Records, WgmmaTile{.tokens = 96, .warpgroups = 2}>(kernels);
  if constexpr (Count >= Tiles::many) {
    add_wgmma_kernels<Format, Element, Records, WgmmaTile{.tokens = 16, .warpgroups = 4},
                      WgmmaTile{.tokens = 32, .warpgroups = 4}, WgmmaTile{.tokens = 48, .warpgroups = 4},
                      WgmmaTile{.tokens = 64, .warpgroups = 3}, WgmmaTile{.tokens = 64, .warpgroups = 4},
                      WgmmaTile{.tokens = 128, .warpgroups = 3}, WgmmaTile{.tokens = 160, .warpgroups = 2},
                      WgmmaTile{.tokens = 192, .warpgroups = 2}>(kernels);
  }
  if constexpr (Count == Tiles::all) {
    add_wgmma_kernels<Format, Element, Records, WgmmaTile{.tokens = 48, .warpgroups = 2, .blocks = 2},
                      WgmmaTile{.tokens = 96, .warpgroups = 3}>(kernels);
  }
}

template <class Format, class Element>
void add_all_records(std::vector<Kernel>& kernels) {
  constexpr bool is_int4 = std::is_same_v<Format, Int4>;
  constexpr Tiles other_tiles = is_row_major<Format> ? Tiles::few : Tiles::many;
  add_kernels<Format, Element, symmetric_records, is_int4 ? Tiles::all : other_tiles>(kernels);
  if constexpr (is_integer<Format>) {
    add_kernels<Format, Element, coarse_records, is_int4 ? Tiles::all : Tiles::few>(kernels);
    add_kernels<Format, Element, fine_records, Tiles::few>(kernels);
  }
}

}  // namespace

template <>
std::vector<Kernel> hopper_kernels<GARFISH_FORMAT>() {
  std::vector<Kernel> kernels;
  add_all_records<GARFISH_FORMAT, Half>(kernels);
  add_all_records<GARFISH_FORMAT, BFloat16>(kernels);
  return kernels;
}

}  // namespace garfish::detail::gpu
