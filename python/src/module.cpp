#include "bindings.hpp"
#include "garfish/device.hpp"
#include "interpreter.hpp"

namespace garfish::python {
namespace {

/// A message may hold a path, which need not be UTF-8.
nb::str to_text(std::string_view message) {
  return nb::str(nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "backslashreplace"));
}

PyObject* exception_type(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
    case ErrorCode::invalid_file: return PyExc_ValueError;
    case ErrorCode::unsupported: return PyExc_NotImplementedError;
    case ErrorCode::out_of_memory: return PyExc_MemoryError;
    case ErrorCode::io: return PyExc_OSError;
    default: return PyExc_RuntimeError;
  }
}

void restore(const std::exception_ptr& from_python) {
  try {
    std::rethrow_exception(from_python);
  } catch (nb::python_error& error) {
    error.restore();
  }
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    if (const std::exception_ptr interrupt = take_interrupt()) {
      restore(interrupt);
    } else {
      PyErr_SetObject(exception_type(error.code()), to_text(error.what()).ptr());
    }
  }
}

/// The library carries on after a warning, so one that a filter makes an error can only be reported.
void warn(std::string_view message) {
  const nb::gil_scoped_acquire locked;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, to_text(message).c_str(), 1) != 0) PyErr_WriteUnraisable(nullptr);
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // PyTorch keeps modules, and so our objects, alive to the end.
  nb::register_exception_translator(&translate);
  set_warning_handler(&warn);
  watch_interpreter();

  module.doc() = "The compiled part of garfish.";
  module.def("version", &version, "MAJOR.MINOR.PATCH.");
  module.def(
      "preferred_device", [] { return Device::preferred().name(); }, WithoutGil(),
      "The first usable GPU, as cuda:INDEX, or else cpu.");
  module.def("set_cpu_threads", &set_cpu_threads, "count"_a, WithoutGil(),
             "Sets how many threads CPU work uses. 0, the default, is one for each available core.");
  bind_arrays(module);
  bind_scheme(module);
  bind_gate(module);
  bind_norm(module);
  bind_weights(module);
  bind_quantizer(module);
  bind_expert_weights(module);
  bind_checkpoint(module);
  bind_model(module);
  bind_packing(module);
  bind_linear(module);
  bind_experts(module);
  bind_router(module);
  bind_verification(module);
  bind_tuning(module);
  bind_communicator(module);
}

}  // namespace
}  // namespace garfish::python

NB_MODULE(_core, module) {
  garfish::python::bind(module);
}
