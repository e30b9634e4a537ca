#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <limits>
#include <thread>

namespace garfish::detail {

/// A number that threads can wait on. Changing it takes no lock, and no system call unless a thread sleeps.
class WatchedCounter {
 public:
  [[nodiscard]] std::uint32_t value() const { return value_.load(); }

  /// Returns the value before.
  std::uint32_t add(std::int32_t change) {
    const std::uint32_t before = value_.fetch_add(static_cast<std::uint32_t>(change));
    if (sleepers_.load() != 0) futex(FUTEX_WAKE_PRIVATE, std::numeric_limits<std::int32_t>::max());
    return before;
  }

  /// Polls for long enough to bridge the gap between two layers, since waking a sleeper takes tens of
  /// microseconds. Yielding lets through any thread that needs this core.
  void await_change(std::uint32_t seen) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds polling_time(200);
    for (const auto start = Clock::now(); Clock::now() - start < polling_time; std::this_thread::yield()) {
      for (int poll = 0; poll < 64; ++poll) {
        if (value() != seen) return;
        relax();
      }
    }
    sleepers_.fetch_add(1);
    while (value() == seen) futex(FUTEX_WAIT_PRIVATE, seen);
    sleepers_.fetch_sub(1);
  }

 private:
  static void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

  void futex(int operation, std::uint32_t argument) {
    syscall(SYS_futex, &value_, operation, argument, nullptr);
  }

  std::atomic<std::uint32_t> value_ = 0;
  std::atomic<std::uint32_t> sleepers_ = 0;
};

}  // namespace garfish::detail
