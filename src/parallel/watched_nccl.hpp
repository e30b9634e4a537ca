#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "cuda/all_reduce/progress.hpp"
#include "cuda/runtime.hpp"
#include "garfish/communicator.hpp"
#include "parallel/nccl.hpp"

namespace garfish::detail {

/// An NCCL communicator whose collectives end. NCCL's kernels wait for a dead rank for ever, so a thread
/// watches them and aborts the communicator.
class WatchedNccl {
 public:
  /// In the current context. It waits for all ranks.
  WatchedNccl(const Nccl::UniqueId& id, int rank, int ranks, const CommunicatorOptions& options);
  WatchedNccl(const WatchedNccl&) = delete;
  WatchedNccl& operator=(const WatchedNccl&) = delete;
  ~WatchedNccl();

  /// x is contiguous and has the shape and type of y. If the communicator fails first, y gets NaN.
  void all_reduce(const void* x, const Matrix& y, Stream stream);

  [[nodiscard]] std::optional<std::string> fault() const;

 private:
  void watch(const std::stop_token& stop);
  void abort(std::string reason);

  double timeout_seconds_;
  gpu::Pinned<gpu::Progress> progress_ = gpu::make_pinned<gpu::Progress>();
  Nccl::Communicator* communicator_ = nullptr;
  std::timed_mutex in_use_;
  std::string fault_;  ///< Complete once `progress_->failed` is set.
  std::jthread watcher_;
};

}  // namespace garfish::detail
