// The kernels of the format GARFISH_FORMAT for any GPU from Ampere on.

#include "cuda/kernels/decode.cuh"
#include "cuda/kernels/expand.cuh"
#include "cuda/kernels/portable_loader.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element, RecordKind Records, int... Tokens>
void add_decode_kernels(std::vector<Kernel>& kernels) {
  (kernels.push_back(
       describe_decode<Format, Element, Records, Tokens, InputKind::wide, PortableLoader<Format, Tokens>>()),
   ...);
}

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  if constexpr (is_integer<Format>) {
    add_decode_kernels<Format, Element, coarse_records, 8, 16>(kernels);
    add_decode_kernels<Format, Element, fine_records, 8, 16>(kernels);
  }
  if constexpr (!std::is_same_v<Format, Dense>) {  // Those are left to cuBLASLt.
    add_decode_kernels<Format, Element, symmetric_records, 8, 16>(kernels);
    kernels.push_back({.function = reinterpret_cast<const void*>(&expand_kernel<Format, Element>),
                       .family = Family::expand,
                       .activation_dtype = Element::dtype});
  }
}

}  // namespace

template <>
std::vector<Kernel> portable_kernels<GARFISH_FORMAT>() {
  std::vector<Kernel> kernels;
  add_kernels<GARFISH_FORMAT, Half>(kernels);
  add_kernels<GARFISH_FORMAT, BFloat16>(kernels);
  return kernels;
}

}  // namespace garfish::detail::gpu
