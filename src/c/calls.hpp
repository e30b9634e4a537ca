#pragma once

// What every function of the C interface does around its call to the C++ one.

#include <exception>
#include <new>

#include "c/values.hpp"
#include "core/errors.hpp"
#include "garfish/experts.hpp"
#include "garfish/garfish.h"
#include "garfish/linear.hpp"
#include "garfish/weights.hpp"

struct garfish_buffer {
  garfish::Buffer value;
};

struct garfish_weights {
  garfish::Weights value;
};

struct garfish_linear {
  garfish::Linear value;
};

struct garfish_expert_weights {
  garfish::ExpertWeights value;
};

struct garfish_experts {
  garfish::Experts value;
};

namespace garfish::detail {

/// Keeps the message for `garfish_last_error`, and returns the status.
garfish_status record_failure(garfish_status status, const char* message) noexcept;

/// Runs `body`, and turns whatever it throws into a status.
template <class Body>
garfish_status guarded(const Body& body) noexcept {
  try {
    body();
    return GARFISH_OK;
  } catch (const Error& error) {
    return record_failure(static_cast<garfish_status>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return record_failure(GARFISH_ERROR_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record_failure(GARFISH_ERROR_INTERNAL, error.what());
  } catch (...) {
    return record_failure(GARFISH_ERROR_INTERNAL, "an exception of unknown type");
  }
}

template <class Value>
Value& pointee(Value* pointer, const char* name) {
  require(pointer != nullptr, "the argument '", name, "' is null");
  return *pointer;
}

#define GARFISH_ARGUMENT(pointer) garfish::detail::pointee(pointer, #pointer)

/// Wraps what `make` returns in a new handle.
template <class Handle, class Make>
garfish_status create(Handle** handle, const Make& make) {
  return guarded([&] {
    require(handle != nullptr, "the place for the new handle is null");
    *handle = nullptr;
    *handle = new Handle{make()};
  });
}

/// Tunes either kind of layer. A callback that stops it is no failure.
template <class Spec>
garfish_status tune_spec(const Spec* spec, garfish_device device, const garfish_linear_options* layer_options,
                         const garfish_tune_options* options, bool* complete) {
  return guarded([&] {
    bool reached_all = false;
    try {
      reached_all =
          tune(from_c(GARFISH_ARGUMENT(spec)), from_c(device), from_c(layer_options), from_c(options))
              .complete;
    } catch (const TuningStopped&) {
      reached_all = false;
    }
    if (complete != nullptr) *complete = reached_all;
  });
}

}  // namespace garfish::detail
