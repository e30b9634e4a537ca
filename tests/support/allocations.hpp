#pragma once

#include <cstdint>

namespace garfish::testing {

/// How often this thread has called `operator new`.
std::int64_t allocation_count();

}  // namespace garfish::testing
