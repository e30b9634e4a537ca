#include "parallel/watched_nccl.hpp"

#include <chrono>
#include <cmath>
#include <future>
#include <memory>
#include <utility>

#include "parallel/meeting.hpp"

namespace garfish::detail {
namespace {

/// The status of a call of NCCL's that waits for other ranks without a limit. If it outlasts the time-out, it
/// is left behind on a thread of its own.
std::optional<int> status_within(double timeout_seconds, std::function<int()> call) {
  std::packaged_task<int()> task(std::move(call));
  std::future<int> status = task.get_future();
  std::thread(std::move(task)).detach();
  if (status.wait_until(deadline_after(timeout_seconds)) == std::future_status::timeout) return std::nullopt;
  return status.get();
}

}  // namespace

WatchedNccl::WatchedNccl(const Nccl::UniqueId& id, int rank, int ranks, const CommunicatorOptions& options)
    : timeout_seconds_(options.timeout_seconds) {
  const auto made = std::make_shared<Nccl::Communicator*>();
  const std::optional<int> status =
      status_within(options.setup_timeout_seconds, [=, context = gpu::current_context()] {
        gpu::check(GARFISH_DRIVER_FUNCTION(cuCtxSetCurrent)(context), "select the GPU");
        return nccl().init_rank(made.get(), ranks, id, rank);
      });
  if (!status) fail(ErrorCode::communication, "NCCL did not start before the time-out");
  nccl().check(*status, "start");
  communicator_ = *made;
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

WatchedNccl::~WatchedNccl() {
  watcher_ = {};
  if (progress_->failed != 0) return;
  if (!status_within(timeout_seconds_, [ended = communicator_] { return nccl().destroy(ended); }))
    warn("NCCL did not shut down before the time-out; a rank has died, or a graph still holds its calls");
}

void WatchedNccl::all_reduce(const void* x, const Matrix& y, Stream stream) {
  gpu::mark_progress(progress_.get(), {}, stream);
  int status = Nccl::success;
  if (const std::scoped_lock lock(in_use_); !fault()) {
    status =
        nccl().all_reduce(x, y.data, static_cast<std::size_t>(y.rows * y.columns),
                          y.dtype == DType::f16 ? Nccl::f16 : Nccl::bf16, Nccl::sum, communicator_, stream);
  }
  gpu::mark_progress(progress_.get(), y, stream);
  nccl().check(status, "sum");
}

std::optional<std::string> WatchedNccl::fault() const {
  return std::atomic_ref(progress_->failed).load() != 0 ? std::optional(fault_) : std::nullopt;
}

void WatchedNccl::watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds interval(10);
  std::uint32_t seen_marks = 0;
  auto deadline = deadline_after(timeout_seconds_);
  for (; !stop.stop_requested(); std::this_thread::sleep_for(interval)) {
    const std::uint32_t marks = std::atomic_ref(progress_->marks).load();
    if (std::exchange(seen_marks, marks) != marks) deadline = deadline_after(timeout_seconds_);
    if (marks % 2 == 0) continue;

    int status = Nccl::success;
    nccl().get_async_error(communicator_, &status);
    if (status != Nccl::success && status != Nccl::in_progress) {
      abort(concat("NCCL failed: ", nccl().error_string(status)));
      return;
    }
    if (std::chrono::steady_clock::now() > deadline) {
      abort(concat("a sum over NCCL did not finish within ", std::llround(timeout_seconds_ * 1000), " ms"));
      return;
    }
  }
}

void WatchedNccl::abort(std::string reason) {
  fault_ = std::move(reason);
  std::atomic_ref(progress_->failed).store(1);
  // No call starts from here on. One that is under way gets time to return; if it is stuck behind the
  // collective that failed, only aborting frees it.
  if (in_use_.try_lock_for(std::chrono::seconds(1))) in_use_.unlock();
  nccl().abort(communicator_);
}

}  // namespace garfish::detail
