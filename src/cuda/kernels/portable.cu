// The kernels of the format GARFISH_FORMAT for any GPU from Ampere on.

#include "cuda/kernels/catalog.cuh"
#include "cuda/kernels/expand.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  add_decode_kernels<Format, Element, false>(kernels);
  kernels.push_back({.function = reinterpret_cast<const void*>(&expand_kernel<Format, Element>),
                     .family = Family::expand,
                     .activation_dtype = Element::dtype});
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
