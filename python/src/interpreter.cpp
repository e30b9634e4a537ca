#include "interpreter.hpp"

#include <unistd.h>

#include <thread>
#include <utility>

namespace garfish::python {
namespace {

thread_local std::exception_ptr interrupt;

bool is_interrupted() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() == 0) return false;
  keep_interrupt(std::make_exception_ptr(nb::python_error()));
  return true;
}

/// Before version 3.14, an interpreter that is ending unwinds any other thread that asks for the GIL. C++
/// answers that by terminating, since the GIL is taken back in a destructor. So from here on such a thread
/// stands still until the process is gone, as later versions of Python have it.
void park_unwinding_threads() {
  static const std::thread::id ending_thread = std::this_thread::get_id();
  static const std::terminate_handler earlier = std::set_terminate([] {
    const bool is_unwound_by_python = std::this_thread::get_id() != ending_thread && Py_IsInitialized() == 0;
    if (!is_unwound_by_python) earlier();
    for (;;) pause();
  });
}

/// Has no destructors to run, and is noexcept, so that an interpreter that ends meanwhile unwinds nothing
/// without the GIL.
PyObject* call_to_the_end(PyObject* callable, PyObject* arguments) noexcept {
  return PyObject_CallObject(callable, arguments);
}

void let_go(PyObject* object) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire locked;
  Py_DECREF(object);
}

}  // namespace

void watch_interpreter() {
  set_interrupt_check(&is_interrupted);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(&park_unwinding_threads));
}

void keep_interrupt(std::exception_ptr exception) {
  interrupt = std::move(exception);
}

std::exception_ptr take_interrupt() {
  return std::exchange(interrupt, nullptr);
}

SharedCallable::SharedCallable(nb::object function) : function_(function.release().ptr(), &let_go) {}

nb::object SharedCallable::operator()(const nb::tuple& arguments) const {
  nb::object result = nb::steal(call_to_the_end(function_.get(), arguments.ptr()));
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

}  // namespace garfish::python
