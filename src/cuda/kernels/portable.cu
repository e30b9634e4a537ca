// The kernels of the format GARFISH_FORMAT for any GPU from Ampere on.

#include "cuda/kernels/catalog.cuh"
#include "cuda/kernels/expand.cuh"
#include "cuda/kernels/portable_loader.cuh"
#include "formats/row_major.hpp"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element, RecordKind... Records>
void add_decode_kernels(std::vector<Kernel>& kernels) {
  (kernels.push_back(describe_decode<Format, Element, Records, 8, PortableLoader<8>>()), ...);
  (kernels.push_back(describe_decode<Format, Element, Records, 16, PortableLoader<16>>()), ...);
}

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  if constexpr (!std::is_same_v<Format, Dense>) {  // Those are left to cuBLASLt.
    add_decode_kernels<Format, Element, symmetric_records, coarse_records, fine_records>(kernels);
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
