#pragma once

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/decode.cuh"

namespace garfish::detail::gpu {

template <class Config, class Element, RecordKind Records, class Function>
Kernel describe(Family family, Function* function) {
  return {.function = reinterpret_cast<const void*>(function),
          .family = family,
          .activation_dtype = Element::dtype,
          .records = Records,
          .threads = Config::threads,
          .tokens = Config::tokens,
          .consumer_warps = Config::consumer_warps,
          .warp_tiles = Config::warp_tiles,
          .blocks_per_multiprocessor = Config::blocks_per_multiprocessor};
}

template <class Format, class Element, RecordKind Records, int Tokens, class Loader>
Kernel describe_decode() {
  using Config = Decode<Format, Element, Records, Tokens, Loader>;
  return describe<Config, Element, Records>(Family::decode, &decode_kernel<Config>);
}

}  // namespace garfish::detail::gpu
