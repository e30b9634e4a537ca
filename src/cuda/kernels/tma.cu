// The kernels of the format GARFISH_FORMAT that load by TMA and multiply with `mma.sync`. Hopper and
// Blackwell get them from the same PTX, so Hopper's tests run Blackwell's code.

#include "cuda/kernels/mma_kernels.cuh"
#include "cuda/kernels/tma_loader.cuh"

namespace garfish::detail::gpu {

template <>
std::vector<Kernel> tma_kernels<GARFISH_FORMAT>() {
  return mma_kernels<TmaLoader, GARFISH_FORMAT>();
}

}  // namespace garfish::detail::gpu
