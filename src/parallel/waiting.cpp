#include "parallel/waiting.hpp"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <thread>
#include <utility>

#include "core/errors.hpp"

namespace garfish {
namespace {

struct InterruptRoute {
  std::mutex mutex;
  std::function<bool()> check;
};

InterruptRoute& interrupt_route() {
  static auto& route = *new InterruptRoute;  // Never destroyed: a thread may still be waiting at exit.
  return route;
}

}  // namespace

void set_interrupt_check(std::function<bool()> check) {
  InterruptRoute& route = interrupt_route();
  const std::scoped_lock lock(route.mutex);
  route.check = std::move(check);
}

namespace detail {

Deadline deadline_after(double seconds) {
  constexpr double longest_seconds = 1e9;  // More would overflow the clock.
  const std::chrono::duration<double> wait(std::fmax(0, std::fmin(seconds, longest_seconds)));
  return std::chrono::steady_clock::now() + std::chrono::ceil<std::chrono::nanoseconds>(wait);
}

void heed_interrupts() {
  InterruptRoute& route = interrupt_route();
  std::unique_lock lock(route.mutex);
  const auto check = route.check;
  lock.unlock();  // The check may call back into the library.
  if (check && check()) fail(ErrorCode::interrupted, "the wait for other ranks was interrupted");
}

bool poll_until(Deadline deadline, const std::function<bool()>& is_done) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds shortest_sleep(50);  // The system would stretch a shorter one.
  constexpr std::chrono::milliseconds longest_sleep(5);
  const Clock::time_point start = Clock::now();
  for (Clock::time_point heeded = start; !is_done();) {
    const Clock::time_point now = Clock::now();
    if (now > deadline) return false;
    if (now - heeded >= interrupt_interval) {
      heed_interrupts();
      heeded = now;
    }
    // Sleeping for a small share of the time so far makes no wait much longer than it had to be.
    const Clock::duration pause = std::min<Clock::duration>((now - start) / 16, longest_sleep);
    if (pause < shortest_sleep) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(pause);
    }
  }
  return true;
}

}  // namespace detail
}  // namespace garfish
