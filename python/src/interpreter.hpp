#pragma once

#include <exception>
#include <memory>

#include "bindings.hpp"

// What the library's threads need to call the interpreter, even as the process is interrupted or ends.

namespace garfish::python {

/// Lets signals interrupt waits for other ranks, and lets the process end while daemon threads are in calls.
void watch_interpreter();

/// Keeps an exception such as `KeyboardInterrupt` while the library unwinds with `ErrorCode::interrupted`.
void keep_interrupt(std::exception_ptr exception);
/// This thread's, or null. It is forgotten.
std::exception_ptr take_interrupt();

/// A Python function that the library may copy and destroy without the GIL.
class SharedCallable {
 public:
  explicit SharedCallable(nb::object function);

  /// Needs the GIL.
  nb::object operator()(const nb::tuple& arguments) const;

 private:
  std::shared_ptr<PyObject> function_;
};

}  // namespace garfish::python
