#pragma once

#include <cstdint>

namespace garfish::detail {

using RangeFunction = void (*)(const void* context, std::int64_t begin, std::int64_t end);

void run_in_parallel(std::int64_t count, std::int64_t grain, RangeFunction function, const void* context);

/// Calls `body(begin, end)` on the CPU's threads for ranges that cover [0, count), and waits. Every range
/// starts at a multiple of `grain`. The body must not throw.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  const RangeFunction call = [](const void* context, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_in_parallel(count, grain, call, &body);
}

}  // namespace garfish::detail
