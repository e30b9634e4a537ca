#include "parallel/watched_nccl.hpp"

#include <atomic>
#include <chrono>
#include <cmath>
#include <utility>

#include "parallel/waiting.hpp"

namespace garfish::detail {
namespace {

[[noreturn]] void fail_late(std::string_view action, double timeout_seconds) {
  fail(ErrorCode::communication, "NCCL did not ", action, " within ", std::llround(timeout_seconds * 1000),
       " ms");
}

}  // namespace

WatchedNccl::WatchedNccl(const Nccl::UniqueId& id, int rank, int ranks, const CommunicatorOptions& options,
                         const Matrix& scratch)
    : timeout_seconds_(options.timeout_seconds) {
  Nccl::Config config;
  try {
    complete("start", options.setup_timeout_seconds,
             [&] { return nccl().init_rank(&communicator_, ranks, id, rank, &config); });
    connect_every_size(scratch, options.setup_timeout_seconds);
  } catch (const Error&) {
    nccl().abort(take());
    throw;
  }
  watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): `nccl` has been loaded.
WatchedNccl::~WatchedNccl() {
  watcher_ = {};
  if (fault()) {
    nccl().abort(take());
    return;
  }
  // This wait heeds no interrupts, since a destructor could not pass one on.
  const Deadline deadline = deadline_after(timeout_seconds_);
  nccl().finalize(communicator_);
  while (status() == Nccl::in_progress && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (status() == Nccl::success) {
    nccl().destroy(take());
    return;
  }
  warn("NCCL did not shut down in good order; a rank has died, or a graph still holds its calls");
  std::thread([left = take()] { nccl().abort(left); }).detach();  // It would wait for such a graph.
}

void WatchedNccl::all_reduce(const void* x, const Matrix& y, Stream stream) {
  gpu::mark_progress(progress_.get(), {}, stream);
  try {
    enqueue_sum(x, y, stream, timeout_seconds_);
  } catch (const Error& error) {
    give_up(error.what());
    gpu::mark_progress(progress_.get(), y, stream);
    throw;
  }
  gpu::mark_progress(progress_.get(), y, stream);
}

void WatchedNccl::give_up(std::string reason) {
  std::call_once(first_fault_, [&] {
    fault_ = std::move(reason);
    std::atomic_ref(progress_->failed).store(1);
  });
}

std::optional<std::string> WatchedNccl::fault() const {
  return std::atomic_ref(progress_->failed).load() != 0 ? std::optional(fault_) : std::nullopt;
}

void WatchedNccl::complete(std::string_view action, double timeout_seconds,
                           const std::function<int()>& call) {
  int result = Nccl::success;
  if (const std::scoped_lock lock(mutex_); !fault()) result = call();
  const auto is_done = [&] {
    if (result == Nccl::in_progress) result = status();
    return result != Nccl::in_progress;
  };
  if (!poll_until(deadline_after(timeout_seconds), is_done)) fail_late(action, timeout_seconds);
  if (const auto reason = fault()) fail(ErrorCode::communication, *reason);
  nccl().check(result, action);
}

int WatchedNccl::status() {
  const std::scoped_lock lock(mutex_);
  int latest = Nccl::success;
  const int result = communicator_ != nullptr ? nccl().get_async_error(communicator_, &latest) : latest;
  return result != Nccl::success ? result : latest;
}

void WatchedNccl::enqueue_sum(const void* x, const Matrix& y, Stream stream, double timeout_seconds) {
  complete("sum", timeout_seconds, [&] {
    return nccl().all_reduce(x, y.data, static_cast<std::size_t>(y.rows * y.columns),
                             y.dtype == DType::f16 ? Nccl::f16 : Nccl::bf16, Nccl::sum, communicator_,
                             stream);
  });
}

/// NCCL chooses an algorithm by the size of a sum, and connects the ranks for it on first use, which
/// allocates and waits. Small steps through all sizes leave none of that to later calls.
void WatchedNccl::connect_every_size(Matrix scratch, double timeout_seconds) {
  const gpu::OwnedStream stream = gpu::make_stream();
  scratch.columns *= std::exchange(scratch.rows, 1);
  for (; scratch.columns > 0; scratch.columns = scratch.columns * 3 / 4) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      scratch.dtype = dtype;
      enqueue_sum(scratch.data, scratch, stream.get(), timeout_seconds);
    }
  }
  if (!poll_until(deadline_after(timeout_seconds), [&] { return gpu::has_finished(stream.get()); }))
    fail_late("connect the ranks", timeout_seconds);
}

void WatchedNccl::watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds interval(10);
  std::uint32_t seen_marks = 0;
  Deadline deadline = deadline_after(timeout_seconds_);
  for (; !stop.stop_requested() && !fault(); std::this_thread::sleep_for(interval)) {
    const std::uint32_t marks = std::atomic_ref(progress_->marks).load();
    if (std::exchange(seen_marks, marks) != marks) deadline = deadline_after(timeout_seconds_);
    if (marks % 2 == 0) continue;
    if (const int latest = status(); latest != Nccl::success && latest != Nccl::in_progress) {
      give_up(concat("NCCL failed: ", nccl().error_string(latest)));
    } else if (std::chrono::steady_clock::now() > deadline) {
      give_up(concat("a sum over NCCL did not finish within ", std::llround(timeout_seconds_ * 1000), " ms"));
    }
  }
  if (fault()) nccl().abort(take());
}

Nccl::Communicator* WatchedNccl::take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(communicator_, nullptr);
}

}  // namespace garfish::detail
