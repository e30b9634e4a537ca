// The sm_90a kernels that multiply the format GARFISH_FORMAT by FP8 activations.

#include "cuda/kernels/batch.cuh"
#include "cuda/kernels/fp8_loop.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  // Tokens, consumer warpgroups, channel tiles of a warp, blocks on a multiprocessor.
  // clang-format off
  add_batch_kernels<Fp8Loop, Format, Element, coarse_records,
                    BatchTile{16, 2, 1, 2}, BatchTile{32, 2, 1, 2}, BatchTile{64, 3, 1, 1},
                    BatchTile{96, 3, 1, 1}, BatchTile{128, 2, 1, 1}, BatchTile{256, 2, 1, 1}>(kernels);
  if constexpr (is_row_major<Format>) {  // cuBLASLt fills the other gaps for these.
    add_batch_kernels<Fp8Loop, Format, Element, coarse_records, BatchTile{64, 2, 1, 1}>(kernels);
  } else {
    add_batch_kernels<Fp8Loop, Format, Element, coarse_records,
                      BatchTile{16, 4, 1, 1}, BatchTile{32, 4, 1, 1}, BatchTile{48, 4, 1, 1},
                      BatchTile{64, 4, 1, 1}, BatchTile{64, 2, 2, 1}, BatchTile{128, 2, 2, 1},
                      BatchTile{192, 2, 1, 1}>(kernels);
  }
  // clang-format on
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
