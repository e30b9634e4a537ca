#pragma once

// What every function of the C interface does around its call to the C++ one.

#include <exception>
#include <new>

#include "core/errors.hpp"
#include "garfish/garfish.h"
#include "garfish/linear.hpp"
#include "garfish/weights.hpp"

struct garfish_weights {
  garfish::Weights value;
};

struct garfish_linear {
  garfish::Linear value;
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

}  // namespace garfish::detail
