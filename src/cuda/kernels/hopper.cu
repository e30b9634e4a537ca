// The sm_90a kernels that multiply the format GARFISH_FORMAT by 16-bit activations.

#include "cuda/kernels/batch.cuh"
#include "cuda/kernels/decode.cuh"
#include "cuda/kernels/wide_loop.cuh"

namespace garfish::detail::gpu {
namespace {

/// The commoner a scheme is, the more of the budget of kernels it gets.
enum class Tiles { few, many, all };

template <class Format, class Element, RecordKind Records, int Tokens, InputKind Input>
Kernel decode() {
  return describe_decode<Format, Element, Records, Tokens, Input, TmaLoader<Format, Tokens, Input>>();
}

template <class Format, class Element, RecordKind Records, Tiles Count>
void add_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back(decode<Format, Element, Records, 8, InputKind::wide>());
  if constexpr (std::is_same_v<Format, Int4>) {
    kernels.push_back(decode<Format, Element, Records, 8, InputKind::pre_scaled>());
    kernels.push_back(decode<Format, Element, Records, 16, InputKind::pre_scaled>());
  }
  // Tokens, consumer warpgroups, channel tiles of a warp, blocks on a multiprocessor.
  // clang-format off
  add_batch_kernels<WideLoop, Format, Element, Records,
                    BatchTile{16, 2, 1, 2}, BatchTile{32, 2, 1, 2}, BatchTile{64, 2, 1, 2},
                    BatchTile{128, 2, 1, 1}, BatchTile{256, 2, 1, 1}>(kernels);
  if constexpr (Count >= Tiles::many || std::is_same_v<Format, Dense>)
    add_batch_kernels<WideLoop, Format, Element, Records, BatchTile{96, 2, 1, 1}>(kernels);
  if constexpr (Count >= Tiles::many) {
    add_batch_kernels<WideLoop, Format, Element, Records,
                      BatchTile{16, 4, 1, 1}, BatchTile{32, 4, 1, 1}, BatchTile{48, 4, 1, 1},
                      BatchTile{64, 3, 1, 1}, BatchTile{64, 4, 1, 1}, BatchTile{128, 3, 1, 1},
                      BatchTile{160, 2, 1, 1}, BatchTile{192, 2, 1, 1}>(kernels);
  }
  if constexpr (Count == Tiles::all) {
    add_batch_kernels<WideLoop, Format, Element, Records,
                      BatchTile{32, 2, 2, 1}, BatchTile{48, 2, 1, 2}, BatchTile{96, 3, 1, 1}>(kernels);
  }
  // clang-format on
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
