#include "support/allocations.hpp"

#include <cstdlib>
#include <new>

namespace {

thread_local std::int64_t count = 0;

}  // namespace

std::int64_t garfish::testing::allocation_count() {
  return count;
}

#ifdef GARFISH_SANITIZED

// A sanitizer brings its own operator new, and checks less without it.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): it looks this up by name.
extern "C" void __sanitizer_malloc_hook(const volatile void* /*memory*/, std::size_t /*size*/) {
  ++count;
}

#else

// The standard library's forms for arrays and std::nothrow call these.

void* operator new(std::size_t size) {
  ++count;
  if (void* memory = std::malloc(size == 0 ? 1 : size)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept {
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}

#endif
