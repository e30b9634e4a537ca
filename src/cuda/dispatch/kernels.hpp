#pragma once

#include "backend/dispatcher.hpp"

// The kernels behind a GPU's `Dispatcher`, as the host sees them. Each `load_` function loads kernels onto
// the current GPU, and each `launch_` function enqueues one there. Only Hopper's may be `dependent`.

namespace garfish::detail::gpu {

/// Passing this much to `load_kernel` lets a kernel with no dynamic shared memory overlap those that have it.
inline constexpr int token_shared_bytes = 1;

void load_choosing();
void launch_choosing(Choosing job, bool dependent, Stream stream);

void load_sorting();
void launch_sorting(Sorting job, bool dependent, Stream stream);

void load_routed_pass();
void launch_routed_pass(RoutedPass job, bool dependent, Stream stream);

void load_combining();
void launch_combining(Combining job, const Exchange* exchange, bool dependent, Stream stream);

}  // namespace garfish::detail::gpu
