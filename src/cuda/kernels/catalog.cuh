#pragma once

#include <vector>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/decode.cuh"

namespace garfish::detail::gpu {

template <class Format, class Element, int RecordSteps, int Tokens, bool Hopper>
Kernel describe_decode() {
  using Config = Decode<Format, Element, RecordSteps, Tokens, Hopper>;
  return {.function = reinterpret_cast<const void*>(&decode_kernel<Config>),
          .family = Family::decode,
          .activation_dtype = Element::dtype,
          .record_steps = RecordSteps,
          .threads = Config::threads,
          .tokens = Tokens,
          .consumer_warps = decode_consumer_warps,
          .warp_tiles = decode_max_warp_tiles,
          .blocks_per_multiprocessor = Config::blocks_per_multiprocessor};
}

template <class Format, class Element, bool Hopper>
void add_decode_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back(describe_decode<Format, Element, coarse_record_steps, 8, Hopper>());
  kernels.push_back(describe_decode<Format, Element, coarse_record_steps, 16, Hopper>());
  kernels.push_back(describe_decode<Format, Element, fine_record_steps, 8, Hopper>());
  kernels.push_back(describe_decode<Format, Element, fine_record_steps, 16, Hopper>());
}

}  // namespace garfish::detail::gpu
