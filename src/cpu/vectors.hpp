#pragma once

#include <cstring>

// Vector code is compiled once for each instruction set. `Isa` gives the vector types `Floats` and `Words`,
// of `lanes` elements, and the few operations that the compiler's own operators lack.

namespace garfish::detail::cpu {

template <class Vector>
[[gnu::always_inline]] inline Vector load_vector(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
[[gnu::always_inline]] inline void store_vector(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

/// The same bits as another type of vector.
template <class To, class From>
[[gnu::always_inline]] inline To vector_cast(From vector) {
  return load_vector<To>(&vector);
}

}  // namespace garfish::detail::cpu
