#include "cuda/rows/row_passes.hpp"

#include <mutex>
#include <set>
#include <utility>

#include "cuda/rows/row_kernels.hpp"

namespace garfish::detail::gpu {
void load_row_kernels(const GpuProperties& gpu, DType dtype) {
  static std::mutex mutex;
  static std::set<std::pair<CUcontext, DType>> loaded;
  const std::scoped_lock lock(mutex);
  if (loaded.contains({current_context(), dtype})) return;

  load_any_pass(dtype);
  if (gpu.is_hopper() && dtype != DType::f32) {
    load_norm(gpu, dtype);
    load_reordering();
    load_token_rounding(dtype);
  }
  loaded.emplace(current_context(), dtype);
}

void launch_row_pass(const GpuProperties& gpu, const RowPass& pass, bool dependent, Stream stream) {
  const RowLaunch launch{gpu.multiprocessors, gpu.shared_bytes_per_multiprocessor,
                         dependent && gpu.is_hopper(), stream};
  if (gpu.is_hopper() && suits_norm(pass)) {
    launch_norm(pass, launch);
  } else if (gpu.is_hopper() && suits_reordering(pass)) {
    launch_reordering(pass, launch);
  } else if (gpu.is_hopper() && suits_token_rounding(pass, gpu.multiprocessors)) {
    launch_token_rounding(pass, launch);
  } else {
    launch_any_pass(pass, launch);
  }
}

}  // namespace garfish::detail::gpu
