// The kernels of the format GARFISH_FORMAT for any GPU from Ampere on.

#include "cuda/kernels/mma_kernels.cuh"
#include "cuda/kernels/portable_loader.cuh"

namespace garfish::detail::gpu {

template <>
std::vector<Kernel> portable_kernels<GARFISH_FORMAT>() {
  return mma_kernels<PortableLoader, GARFISH_FORMAT>();
}

}  // namespace garfish::detail::gpu
