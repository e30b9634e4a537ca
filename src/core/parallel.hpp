#pragma once

#include <cstdint>

namespace garfish::detail {

/// Starts any of the `cpu_threads()` that are not running, which in a forked child is all of them. This may
/// allocate and lock, so `parallel_for` does not do it.
void start_cpu_threads();

using RangeFunction = void (*)(const void* context, std::int64_t begin, std::int64_t end);

void run_in_parallel(std::int64_t count, std::int64_t grain, RangeFunction function, const void* context);

/// Calls `body(begin, end)` on the running threads for ranges that cover [0, count), and waits. Every range
/// starts at a multiple of `grain`. The body must not throw, and has the default floating-point environment.
/// The threads serve one call at a time; a concurrent or nested call runs on its caller alone.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  const RangeFunction call = [](const void* context, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_in_parallel(count, grain, call, &body);
}

}  // namespace garfish::detail
