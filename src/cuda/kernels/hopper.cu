// The sm_90a kernels of the format GARFISH_FORMAT.

#include "cuda/kernels/batch.cuh"
#include "cuda/kernels/catalog.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element, int RecordSteps, BatchTile... Tiles>
void add_batch_kernels(std::vector<Kernel>& kernels) {
  const auto add = [&]<class Config>(Config) {
    kernels.push_back({.function = reinterpret_cast<const void*>(&batch_kernel<Config>),
                       .family = Family::batch,
                       .activation_dtype = Element::dtype,
                       .record_steps = RecordSteps,
                       .threads = Config::threads,
                       .tokens = Config::tokens,
                       .consumer_warps = Config::consumer_warps,
                       .warp_tiles = Config::warp_tiles,
                       .blocks_per_multiprocessor = Config::blocks_per_multiprocessor,
                       .knob = Config::burst_steps});
  };
  (add(Batch<Format, Element, RecordSteps, Tiles>{}), ...);
}

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  add_decode_kernels<Format, Element, true>(kernels);
  kernels.push_back(describe_decode<Format, Element, 8, 8, true>());
  kernels.push_back(describe_decode<Format, Element, 8, 16, true>());
  add_batch_kernels<Format, Element, coarse_record_steps, BatchTile{16, 2, 1, 4, 2},
                    BatchTile{16, 1, 1, 4, 2}, BatchTile{16, 4, 1, 4, 1}, BatchTile{32, 2, 1, 4, 2},
                    BatchTile{32, 2, 2, 4, 1}, BatchTile{32, 4, 1, 4, 1}, BatchTile{32, 3, 1, 4, 1},
                    BatchTile{32, 1, 1, 4, 2}, BatchTile{64, 2, 1, 4, 2}, BatchTile{64, 2, 2, 4, 1},
                    BatchTile{64, 4, 1, 4, 1}, BatchTile{64, 3, 1, 4, 1}, BatchTile{64, 1, 1, 4, 2},
                    BatchTile{128, 2, 1, 4, 1}, BatchTile{128, 2, 2, 4, 1}, BatchTile{128, 3, 1, 4, 1},
                    BatchTile{128, 4, 1, 2, 1}, BatchTile{256, 2, 1, 4, 1}>(kernels);
}

}  // namespace

template <>
std::vector<Kernel> hopper_kernels<GARFISH_FORMAT>() {
  std::vector<Kernel> kernels;
  // add_kernels<GARFISH_FORMAT, Half>(kernels);
  add_kernels<GARFISH_FORMAT, BFloat16>(kernels);
  return kernels;
}

}  // namespace garfish::detail::gpu
