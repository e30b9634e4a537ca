#include "parallel/placement.hpp"

#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "core/errors.hpp"
#include "parallel/meeting.hpp"

#if GARFISH_WITH_CUDA
#include "cuda/partition.hpp"
#endif

namespace garfish::detail {

Placement::Placement(Device first, int ranks) {
  check_rank(0, ranks);
  const auto counted = [ranks](std::string_view noun) {
    return concat(ranks, " ", noun, ranks == 1 ? "" : "s");
  };
  places_.resize(ranks, {first});
  description_ = concat(counted("thread"), " on the CPU");
  if (!first.is_cuda()) return;
  static_cast<void>(first.description());  // Throws if it is unusable.
#if GARFISH_WITH_CUDA
  if (first.index() + ranks <= gpu::device_count()) {
    for (int rank = 0; rank < ranks; ++rank) places_[rank].device = Device::cuda(first.index() + rank);
    description_ = counted("GPU");
    return;
  }
  const auto partitions = gpu::Partition::divide(first.index(), ranks);
  for (int rank = 0; rank < ranks; ++rank) places_[rank].enter = [part = partitions[rank]] { part->enter(); };
  description_ = concat(counted("partition"), " of ", first.name(), ", with ",
                        partitions.front()->multiprocessors(), " multiprocessors each");
#endif
}

void Placement::run(const std::function<void(const Group&, Device)>& work) const {
  std::mutex mutex;
  std::exception_ptr first_error;
  // A rank's group goes when it returns, after its error is kept: the others then stop waiting for it.
  const auto run_rank = [&](Group given) {
    const Group group = std::move(given);
    try {
      const Place& place = places_[group.rank];
      place.enter();
      work(group, place.device);
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (!first_error) first_error = std::current_exception();
    }
  };
  std::vector<std::jthread> threads;
  for (Group& group : Group::of_threads(static_cast<int>(places_.size())))
    threads.emplace_back(run_rank, std::move(group));
  threads.clear();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace garfish::detail
