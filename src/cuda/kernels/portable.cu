// The kernels of the format GARFISH_FORMAT for any GPU from Ampere on.

#include "cuda/kernels/expand.cuh"
#include "cuda/kernels/mma_loop.cuh"
#include "cuda/kernels/portable_loader.cuh"
#include "cuda/kernels/product_kernel.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Format, class Element, RecordKind Records>
void add_mma_kernels(std::vector<Kernel>& kernels) {
  add_kernels_of<PortableLoader, Format, MmaLoop<Format, Element, Records, 8>,
                 MmaLoop<Format, Element, Records, 16>>(kernels);
}

/// Dense weights are left to cuBLASLt.
template <class Format>
constexpr bool has_kernels = !std::is_same_v<Format, Dense>;

template <class Format, class Element>
void add_kernels(std::vector<Kernel>& kernels) {
  if constexpr (is_integer<Format>) {
    add_mma_kernels<Format, Element, coarse_records>(kernels);
    add_mma_kernels<Format, Element, fine_records>(kernels);
  }
  if constexpr (has_kernels<Format>) add_mma_kernels<Format, Element, symmetric_records>(kernels);
}

template <class Format, class Element>
const void* expander() {
  if constexpr (has_kernels<Format>) return reinterpret_cast<const void*>(&expand_kernel<Format, Element>);
  return nullptr;
}

}  // namespace

template <>
std::vector<Kernel> portable_kernels<GARFISH_FORMAT>() {
  std::vector<Kernel> kernels;
  add_kernels<GARFISH_FORMAT, Half>(kernels);
  add_kernels<GARFISH_FORMAT, BFloat16>(kernels);
  return kernels;
}

template <>
const void* expand_kernel_of<GARFISH_FORMAT>(DType activation_dtype) {
  return activation_dtype == DType::f16 ? expander<GARFISH_FORMAT, Half>()
                                        : expander<GARFISH_FORMAT, BFloat16>();
}

}  // namespace garfish::detail::gpu
