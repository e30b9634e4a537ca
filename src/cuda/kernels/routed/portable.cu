// The kernels for experts of the format GARFISH_FORMAT, for any GPU from Ampere on.

#include "cuda/kernels/mma_loop.cuh"
#include "cuda/kernels/routed/routed_kernel.cuh"

namespace garfish::detail::gpu {
namespace {

/// One width serves all calls, since these are compiled for every architecture.
template <class Format, class Element, RecordKind Records>
Kernel kernel() {
  return routed_kernel_of<PortableWeights<Format>,
                          MmaLoop<Format, Element, Records, 16, InputForm{}, Patches::many>>();
}

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel<Format, Element, symmetric_records>());
  if constexpr (is_integer<Format>) {
    kernels.push_back(kernel<Format, Element, coarse_records>());
    kernels.push_back(kernel<Format, Element, fine_records>());
  }
}

}  // namespace

template <>
std::vector<Kernel> routed_portable_kernels<GARFISH_FORMAT>() {
  std::vector<Kernel> kernels;
  add_kernels<GARFISH_FORMAT, Half>(kernels);
  add_kernels<GARFISH_FORMAT, BFloat16>(kernels);
  return kernels;
}

}  // namespace garfish::detail::gpu
