// The sm_90a kernels of the format GARFISH_FORMAT.

#include "cuda/kernels/batch.cuh"
#include "cuda/kernels/catalog.cuh"
#include "cuda/kernels/dense_reader.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element, RecordKind Records, BatchTile Tile>
Kernel describe_batch() {
  using Config = Batch<Format, Element, Records, Tile>;
  Kernel kernel = describe<Config, Element, Records>(Family::batch, &batch_kernel<Config>);
  kernel.least_registers = Config::launch_registers;
  return kernel;
}

template <class Format, class Element, RecordKind Records, BatchTile... Tiles>
void add_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back(describe_decode<Format, Element, Records, 8, TmaLoader<Format, 8>>());
  (kernels.push_back(describe_batch<Format, Element, Records, Tiles>()), ...);
}

template <class Format, class Element, RecordKind Records>
void add_all_tiles(std::vector<Kernel>& kernels) {
  // Tokens, consumer warpgroups, channel tiles of a warp, blocks on a multiprocessor.
  // clang-format off
  add_kernels<Format, Element, Records,
              BatchTile{16, 2, 1, 2}, BatchTile{16, 4, 1, 1},
              BatchTile{32, 2, 1, 2}, BatchTile{32, 4, 1, 1}, BatchTile{32, 2, 2, 1},
              BatchTile{48, 2, 1, 2}, BatchTile{48, 4, 1, 1},
              BatchTile{64, 2, 1, 2}, BatchTile{64, 3, 1, 1}, BatchTile{64, 4, 1, 1},
              BatchTile{96, 2, 1, 1}, BatchTile{96, 3, 1, 1},
              BatchTile{128, 2, 1, 1}, BatchTile{128, 3, 1, 1},
              BatchTile{160, 2, 1, 1}, BatchTile{192, 2, 1, 1}, BatchTile{256, 2, 1, 1}>(kernels);
  // clang-format on
}

template <class Format, class Element>
void add_all_records(std::vector<Kernel>& kernels) {
  if constexpr (std::is_same_v<Format, Dense>) {
    add_kernels<Format, Element, symmetric_records, BatchTile{16, 2, 1, 2}, BatchTile{32, 2, 1, 2},
                BatchTile{64, 2, 1, 2}, BatchTile{96, 2, 1, 1}, BatchTile{128, 2, 1, 1},
                BatchTile{256, 2, 1, 1}>(kernels);
  } else {
    add_all_tiles<Format, Element, symmetric_records>(kernels);
    add_all_tiles<Format, Element, coarse_records>(kernels);
    add_kernels<Format, Element, fine_records, BatchTile{32, 2, 1, 2}, BatchTile{64, 3, 1, 1},
                BatchTile{128, 2, 1, 1}, BatchTile{256, 2, 1, 1}>(kernels);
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
