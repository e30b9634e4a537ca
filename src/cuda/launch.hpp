#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace garfish::detail::gpu {

struct Launch {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  dim3 cluster = {};  ///< Blocks in a cluster.
  /// Programmatic dependent launch (PDL). Only for kernels that are compiled for Hopper or later, and call
  /// `wait_for_previous_kernel` on every path.
  bool dependent = false;
  cudaStream_t stream = nullptr;
};

void launch_kernel(const void* function, const Launch& launch, void** arguments);

/// Enqueues a kernel on the current GPU. Arguments past those that it takes are ignored.
template <class... Arguments>
void launch_kernel(const void* function, const Launch& launch, Arguments&... arguments) {
  void* addresses[] = {&arguments...};
  launch_kernel(function, launch, static_cast<void**>(addresses));
}

/// What a kernel with no dynamic shared memory passes to `load_kernel`. It then gets the same shared-memory
/// carve-out as the products, and so can run beside them on a multiprocessor.
inline constexpr int nominal_shared_bytes = 1;

/// Loads a kernel onto the current GPU now, so that its first launch does not block for that, and allows it
/// this much dynamic shared memory. Returns its registers for each thread.
int load_kernel(const void* function, int shared_bytes = 0);

/// How many clusters of this launch the current GPU holds at once.
int resident_clusters(const void* function, const Launch& launch);

}  // namespace garfish::detail::gpu
