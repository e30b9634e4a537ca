#include "cuda/dispatch/dispatcher.hpp"

#include <mutex>
#include <set>

#include "cuda/dispatch/kernels.hpp"

namespace garfish::detail::gpu {

void GpuDispatcher::prepare() const {
  static std::mutex mutex;
  static std::set<CUcontext> loaded;
  const DeviceScope scope(gpu_.index);
  const std::scoped_lock lock(mutex);
  if (loaded.contains(current_context())) return;
  load_choosing();
  load_sorting();
  load_routed_pass();
  load_combining();
  loaded.insert(current_context());
}

void GpuDispatcher::choose(const Choosing& job, Stream stream) const {
  const DeviceScope scope(gpu_.index);
  launch_choosing(job, /*dependent=*/gpu_.is_hopper(), stream);
}

void GpuDispatcher::sort(const Sorting& job, bool dependent, Stream stream) const {
  const DeviceScope scope(gpu_.index);
  launch_sorting(job, dependent, stream);
}

void GpuDispatcher::pass_over_rows(const RoutedPass& job, bool dependent, Stream stream) const {
  const DeviceScope scope(gpu_.index);
  launch_routed_pass(job, dependent, stream);
}

void GpuDispatcher::combine(const Combining& job, const Exchange* exchange, bool dependent,
                            Stream stream) const {
  const DeviceScope scope(gpu_.index);
  launch_combining(job, exchange, dependent, stream);
}

}  // namespace garfish::detail::gpu
