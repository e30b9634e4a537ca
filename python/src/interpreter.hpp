#pragma once

#include <exception>

// What the library's threads need from the interpreter when the process is interrupted or ends.

namespace garfish::python {

/// Lets signals interrupt waits for other ranks, and lets the process end while daemon threads are in calls.
void watch_interpreter();

/// Keeps an exception such as `KeyboardInterrupt` while the library unwinds with `ErrorCode::interrupted`.
void keep_interrupt(std::exception_ptr exception);
/// This thread's, or null. It is forgotten.
std::exception_ptr take_interrupt();

}  // namespace garfish::python
