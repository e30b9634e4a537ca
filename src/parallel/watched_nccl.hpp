#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "cuda/all_reduce/progress.hpp"
#include "cuda/runtime.hpp"
#include "garfish/communicator.hpp"
#include "parallel/nccl.hpp"

namespace garfish::detail {

/// An NCCL communicator whose collectives time out. NCCL's kernels wait for a dead rank for ever, so a thread
/// watches them and aborts the communicator. NCCL allows that only if the communicator is non-blocking and no
/// thread is inside one of its calls.
class WatchedNccl {
 public:
  /// On the current GPU. It waits for all ranks, and overwrites `scratch`, which is as large as any sum.
  WatchedNccl(const Nccl::UniqueId& id, int rank, int ranks, const CommunicatorOptions& options,
              const Matrix& scratch);
  WatchedNccl(const WatchedNccl&) = delete;
  WatchedNccl& operator=(const WatchedNccl&) = delete;
  ~WatchedNccl();

  /// x is contiguous and has the shape and type of y. If the communicator fails first, y gets NaN.
  void all_reduce(const void* x, const Matrix& y, Stream stream);

  /// Makes the watcher abort the communicator. Only the first reason is kept.
  void give_up(std::string reason);
  [[nodiscard]] std::optional<std::string> fault() const;

 private:
  /// Makes a call of NCCL's, and waits until NCCL's own thread has carried it out. `action` completes "NCCL
  /// cannot ...".
  void complete(std::string_view action, double timeout_seconds, const std::function<int()>& call);
  /// `Nccl::in_progress` until the latest call has been carried out.
  [[nodiscard]] int status();
  void enqueue_sum(const void* x, const Matrix& y, Stream stream, double timeout_seconds);
  void connect_every_size(Matrix scratch, double timeout_seconds);
  void watch(const std::stop_token& stop);
  /// The communicator, which nothing here uses afterwards. Null if it has been taken before.
  Nccl::Communicator* take();

  double timeout_seconds_;
  gpu::Pinned<gpu::Progress> progress_ = gpu::make_pinned<gpu::Progress>();
  std::mutex mutex_;  ///< Held during each call that uses the communicator.
  Nccl::Communicator* communicator_ = nullptr;
  std::once_flag first_fault_;
  std::string fault_;  ///< Complete once `progress_->failed` is set.
  std::jthread watcher_;
};

}  // namespace garfish::detail
