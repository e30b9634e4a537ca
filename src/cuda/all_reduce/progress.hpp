#pragma once

#include <cstdint>

#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

/// A counter in host memory, through which a thread can watch collectives that it never sees enqueued, such
/// as those of a graph.
struct Progress {
  std::uint32_t marks;   ///< Odd from the start of a collective to its end.
  std::uint32_t failed;  ///< Set by the host.
};

void load_progress_mark();

/// Adds a mark in stream order, and fills y with NaN if the rank has failed by then. y may be empty.
void mark_progress(Progress* progress, Matrix y, Stream stream);

}  // namespace garfish::detail::gpu
