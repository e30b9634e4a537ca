// The C interface to errors and warnings, devices, and their memory.

#include <array>
#include <cstdio>

#include "c/calls.hpp"
#include "c/values.hpp"
#include "garfish/garfish.h"

using garfish::detail::create;
using garfish::detail::from_c;
using garfish::detail::guarded;
using garfish::detail::to_c;

namespace {

/// An array rather than a string, so that recording a failure cannot itself fail.
thread_local std::array<char, 4096> last_error{};

}  // namespace

garfish_status garfish::detail::record_failure(garfish_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

const char* garfish_last_error() {
  return last_error.data();
}

garfish_status garfish_set_warning_handler(garfish_warning_handler handler, void* context) {
  return guarded([&] {
    garfish::set_warning_handler([handler, context](std::string_view message) {
      if (handler != nullptr) handler(std::string(message).c_str(), context);
    });
  });
}

const char* garfish_version() {
  return garfish::version();
}

garfish_status garfish_preferred_device(garfish_device* device) {
  return guarded([&] { GARFISH_ARGUMENT(device) = to_c(garfish::Device::preferred()); });
}

garfish_status garfish_set_cpu_threads(int32_t count) {
  return guarded([&] { garfish::set_cpu_threads(count); });
}

garfish_status garfish_copy(void* to, garfish_device to_device, const void* from, garfish_device from_device,
                            size_t size, garfish_stream stream) {
  return guarded([&] { garfish::copy(to, from_c(to_device), from, from_c(from_device), size, stream); });
}

garfish_status garfish_synchronize(garfish_device device, garfish_stream stream) {
  return guarded([&] { garfish::synchronize(from_c(device), stream); });
}

garfish_status garfish_buffer_create(size_t size, garfish_device device, garfish_buffer** buffer) {
  return create(buffer, [&] { return garfish::Buffer(size, from_c(device)); });
}

void* garfish_buffer_data(const garfish_buffer* buffer) {
  return buffer != nullptr ? buffer->value.data() : nullptr;
}

size_t garfish_buffer_size(const garfish_buffer* buffer) {
  return buffer != nullptr ? buffer->value.size() : 0;
}

void garfish_buffer_destroy(garfish_buffer* buffer) {
  delete buffer;
}

garfish_matrix garfish_matrix_of(const void* data, garfish_dtype dtype, int64_t rows, int64_t columns,
                                 garfish_device device) {
  return {const_cast<void*>(data), dtype, device, rows, columns, columns, 1};
}

garfish_status garfish_convert(const garfish_matrix* from, const garfish_matrix* to, garfish_stream stream) {
  return guarded(
      [&] { garfish::convert(from_c(GARFISH_ARGUMENT(from)), from_c(GARFISH_ARGUMENT(to)), stream); });
}
