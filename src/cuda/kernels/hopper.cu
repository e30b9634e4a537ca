// The `wgmma` kernels that multiply the format GARFISH_FORMAT by 16-bit activations.

#include "cuda/kernels/product_kernel.cuh"
#include "cuda/kernels/tma_loader.cuh"
#include "cuda/kernels/wgmma_loop.cuh"

namespace garfish::detail::gpu {
namespace {

/// The commoner a scheme is, the more of the library's size and build time it gets.
enum class Tiles { few, many, all };

/// Blocks of so many warpgroups, for each of these numbers of tokens.
template <class Format, class Element, RecordKind Records>
struct Adder {
  std::vector<Kernel>& kernels;

  template <int Warpgroups, int... Tokens>
  void whole() const {
    add_kernels_of<TmaLoader, Format, WgmmaLoop<Format, Element, Records, WgmmaTile{Tokens, Warpgroups}>...>(
        kernels);
  }

  /// Two of these fit a multiprocessor.
  template <int... Tokens>
  void half() const {
    add_kernels_of<
        TmaLoader, Format,
        WgmmaLoop<Format, Element, Records, WgmmaTile{.tokens = Tokens, .warpgroups = 2, .blocks = 2}>...>(
        kernels);
  }
};

template <class Format, class Element, RecordKind Records, Tiles Count>
void add_kernels(std::vector<Kernel>& kernels) {
  const Adder<Format, Element, Records> add{kernels};
  add.template half<16, 32, 64>();
  add.template whole<2, 128, 256>();
  if constexpr (Count >= Tiles::many || std::is_same_v<Format, Dense>) add.template whole<2, 96>();
  if constexpr (Count >= Tiles::many) {
    add.template whole<2, 160, 192>();
    add.template whole<3, 64, 128>();
    add.template whole<4, 16, 32, 48, 64>();
  }
  // With widths in fine steps, some cut of the tokens pads little and also fills its last round of patches.
  if constexpr (Count == Tiles::all) {
    add.template half<48>();
    add.template whole<2, 80, 88, 104, 112, 120, 144, 152, 168, 176, 208, 224, 240>();
    add.template whole<3, 80, 96, 104, 112, 144, 152>();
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
