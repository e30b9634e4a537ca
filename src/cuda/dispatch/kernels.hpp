#pragma once

#include "backend/dispatcher.hpp"

// The kernels behind a GPU's `Dispatcher`, as the host sees them. Each `load_` function loads kernels onto
// the current GPU, and each `launch_` function enqueues one there. Only Hopper's may be `dependent`.

namespace garfish::detail::gpu {

void load_choosing();
void launch_choosing(Choosing job, bool dependent, Stream stream);

void load_sorting();
void launch_sorting(Sorting job, bool dependent, Stream stream);

void load_routed_pass();
void launch_routed_pass(RoutedPass job, bool dependent, Stream stream);

void load_combining();
void launch_combining(Combining job, const Exchange* exchange, bool dependent, Stream stream);

}  // namespace garfish::detail::gpu
