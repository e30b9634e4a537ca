#pragma once

#include <type_traits>
#include <vector>

#include "cuda/kernels/mma_loop.cuh"
#include "cuda/kernels/product_kernel.cuh"

// The instances of `product_kernel` with the `mma` loop, for either loader.

namespace garfish::detail::gpu {

template <template <class, int, InputForm> class Loader, class Format, class Element, RecordKind Records>
void add_mma_kernels(std::vector<Kernel>& kernels) {
  const auto add = [&]<InputForm Input, int... Tokens> {
    add_kernels_of<Loader, Format,
                   MmaLoop<Format, Element, Records, Tokens, Input,
                           Tokens <= most_decode_tokens ? Patches::one : Patches::many>...>(kernels);
  };
  constexpr bool has_tma = Loader<Format, octet_tokens, InputForm{}>::is_tma;
  // Dense weights are otherwise left to cuBLASLt.
  if constexpr (!std::is_same_v<Format, Dense>) {
    add.template operator()<InputForm{}, 8, 16, 32, 64>();
  } else if constexpr (has_tma) {
    add.template operator()<InputForm{}, 8>();
  }
  if constexpr (std::is_same_v<Format, Int4>) add.template operator()<InputForm{}, 48>();
  if constexpr (has_tma && std::is_same_v<Format, Int4>)
    add.template operator()<InputForm{.applies_pre_scale = true}, 8, 16>();
}

template <template <class, int, InputForm> class Loader, class Format>
std::vector<Kernel> mma_kernels() {
  std::vector<Kernel> kernels;
  const auto add = [&]<RecordKind Records> {
    add_mma_kernels<Loader, Format, Half, Records>(kernels);
    add_mma_kernels<Loader, Format, BFloat16, Records>(kernels);
  };
  add.template operator()<symmetric_records>();
  if constexpr (is_integer<Format>) {
    add.template operator()<coarse_records>();
    add.template operator()<fine_records>();
  }
  return kernels;
}

}  // namespace garfish::detail::gpu
