#include "core/parallel.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <csignal>
#include <exception>
#include <fstream>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "core/watched_counter.hpp"
#include "garfish/device.hpp"

namespace garfish {
namespace detail {
namespace {

constexpr int most_threads = 4096;
constexpr std::size_t cache_line = 64;

/// The cores that this thread may run on, or fewer if its container has less processor time than that.
int available_cores() {
  std::array<cpu_set_t, most_threads / CPU_SETSIZE> allowed{};
  std::int64_t cores = sched_getaffinity(0, sizeof allowed, allowed.data()) == 0
                           ? CPU_COUNT_S(sizeof allowed, allowed.data())
                           : std::int64_t{std::thread::hardware_concurrency()};
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream limit("/sys/fs/cgroup/cpu.max"); limit >> quota >> period && period > 0) {
    cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(std::clamp<std::int64_t>(cores, 1, most_threads));
}

/// One `parallel_for`.
struct Loop {
  RangeFunction function;
  const void* context;
  std::int64_t count;
  std::int64_t grain;
  std::int64_t threads;
  alignas(cache_line) std::atomic<std::int64_t> next = 0;

  /// Ranges shrink towards the end, so that threads finish together however late they came.
  void take_ranges() {
    std::int64_t begin = next.load();
    while (begin < count) {
      const std::int64_t end = std::min(count, begin + round_up(ceil_div(count - begin, 2 * threads), grain));
      if (!next.compare_exchange_weak(begin, end)) continue;
      function(context, begin, end);
      begin = next.load();
    }
  }
};

/// Workers are detached and the pool has no destructor, so it serves until the process is gone.
class Pool {
 public:
  [[nodiscard]] int threads() const { return static_cast<int>(helpers_.value()) + 1; }

  /// Calls must not overlap.
  void resize(int threads) {
    // Signals are for the application's own threads, and a new thread inherits its maker's mask.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; workers_ < threads - 1; ++workers_) std::thread(&Pool::work, this, workers_).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads give the same results.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    helpers_.add(std::min(workers_ + 1, threads) - this->threads());
  }

  /// False, with nothing done, if the pool is taken.
  bool try_run(Loop& loop) {
    if (taken_.exchange(true)) return false;
    loop_.store(&loop);
    announcements_.add(1);
    loop.take_ranges();
    // A worker increments `visitors_` before it reads `loop_`, so either this waits for it, or it finds no
    // loop.
    loop_.store(nullptr);
    while (const std::uint32_t visitors = visitors_.value()) visitors_.await_change(visitors);
    taken_.store(false);
    return true;
  }

 private:
  void work(std::uint32_t index) {
    pthread_setname_np(pthread_self(), "garfish");
    std::fesetenv(FE_DFL_ENV);
    for (;;) {
      if (const std::uint32_t helpers = helpers_.value(); index >= helpers) {
        helpers_.await_change(helpers);
        continue;
      }
      const std::uint32_t seen = announcements_.value();
      if (loop_.load() != nullptr) {
        visitors_.add(1);
        if (Loop* loop = loop_.load(); loop != nullptr && std::cmp_less(index + 1, loop->threads))
          loop->take_ranges();
        visitors_.add(-1);
      }
      announcements_.await_change(seen);
    }
  }

  int workers_ = 0;
  WatchedCounter helpers_;  ///< Workers in use. The rest sleep until this changes.
  std::atomic<bool> taken_ = false;
  alignas(cache_line) WatchedCounter announcements_;
  std::atomic<Loop*> loop_ = nullptr;
  alignas(cache_line) WatchedCounter visitors_;
};

constinit Pool pool;
constinit std::mutex resizing;
constinit std::atomic<bool> pool_is_started = false;
constinit std::atomic<int> requested_threads = 0;

void resize_pool() {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { resizing.lock(); }, [] { resizing.unlock(); },
                     [] {
                       std::construct_at(&pool);  // A forked child has none of the pool's threads.
                       pool_is_started = false;
                       resizing.unlock();
                     });
  const std::scoped_lock lock(resizing);
  pool.resize(cpu_threads());
  pool_is_started = true;
}

/// A caller that flushes subnormals to zero would otherwise get results that depend on who ran which range.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_{};
};

}  // namespace

void start_cpu_threads() {
  if (!pool_is_started) resize_pool();
}

void run_in_parallel(std::int64_t count, std::int64_t grain, RangeFunction function, const void* context) {
  if (count <= 0) return;
  const DefaultFloatEnvironment environment;
  Loop loop{function, context, count, grain, pool.threads()};
  if (count <= grain || loop.threads == 1 || !pool.try_run(loop)) function(context, 0, count);
}

}  // namespace detail

void set_cpu_threads(int count) {
  detail::require(count >= 0 && count <= detail::most_threads, "cannot use ", count,
                  " CPU threads; ask for 1 to ", detail::most_threads, ", or 0 for one per core");
  detail::requested_threads = count;
  detail::resize_pool();
}

int cpu_threads() {
  const int requested = detail::requested_threads;
  return requested > 0 ? requested : detail::available_cores();
}

}  // namespace garfish
