#include "cuda/launch.hpp"

#include <array>

#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {
namespace {

using Attributes = std::array<cudaLaunchAttribute, 2>;

cudaLaunchConfig_t configure(const Launch& launch, Attributes& attributes) {
  unsigned count = 0;
  if (launch.cluster.x * launch.cluster.y > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {launch.cluster.x, launch.cluster.y, 1};
  }
  if (launch.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  return {.gridDim = launch.grid,
          .blockDim = dim3(static_cast<unsigned>(launch.threads)),
          .dynamicSmemBytes = static_cast<std::size_t>(launch.shared_bytes),
          .stream = launch.stream,
          .attrs = attributes.data(),
          .numAttrs = count};
}

}  // namespace

void launch_kernel(const void* function, const Launch& launch, void** arguments) {
  Attributes attributes{};
  const cudaLaunchConfig_t config = configure(launch, attributes);
  check(cudaLaunchKernelExC(&config, function, arguments), "launch a kernel");
}

int load_kernel(const void* function, int shared_bytes) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, function), "load a kernel");
  if (shared_bytes == 0) return attributes.numRegs;
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "load a kernel");
  // Kernels can only overlap on a multiprocessor if they ask for the same shared-memory carve-out.
  check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "load a kernel");
  return attributes.numRegs;
}

int resident_clusters(const void* function, const Launch& launch) {
  Attributes attributes{};
  const cudaLaunchConfig_t config = configure(launch, attributes);
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, function, &config), "query a kernel's occupancy");
  return clusters;
}

}  // namespace garfish::detail::gpu
