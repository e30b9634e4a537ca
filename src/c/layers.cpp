// The C interface. Each function checks its pointers and makes one call to the C++ interface.

#include <array>
#include <cstdio>

#include "c/calls.hpp"
#include "c/values.hpp"
#include "garfish/garfish.h"

struct garfish_buffer {
  garfish::Buffer value;
};

namespace {

using garfish::DType;
using garfish::detail::bytes;
using garfish::detail::create;
using garfish::detail::from_c;
using garfish::detail::guarded;
using garfish::detail::to_c;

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

garfish_status garfish_layer_spec_of(const garfish_weights* weights, garfish_dtype activation_dtype,
                                     garfish_layer_spec* spec) {
  return guarded([&] {
    GARFISH_ARGUMENT(spec) =
        to_c(garfish::LayerSpec::of(GARFISH_ARGUMENT(weights).value, DType{activation_dtype}));
  });
}

garfish_status garfish_packed_size(const garfish_layer_spec* spec, size_t* size) {
  return guarded([&] { GARFISH_ARGUMENT(size) = from_c(GARFISH_ARGUMENT(spec)).packed_size(); });
}

garfish_status garfish_pack(const garfish_weights* weights, garfish_dtype activation_dtype, void* packed,
                            size_t packed_size, garfish_device device, garfish_stream stream) {
  return guarded([&] {
    garfish::pack(GARFISH_ARGUMENT(weights).value, DType{activation_dtype}, bytes(packed, packed_size),
                  from_c(device), stream);
  });
}

garfish_status garfish_cache_open(const char* file, garfish_cache** cache) {
  return create(cache, [&] {
    return file != nullptr ? garfish::TuningCache::open(file) : garfish::TuningCache::in_memory();
  });
}

garfish_status garfish_cache_from_bytes(const void* bytes, size_t size, garfish_cache** cache) {
  return create(cache, [&] {
    garfish::detail::require(bytes != nullptr || size == 0, "the argument 'bytes' is null");
    return garfish::TuningCache::from_bytes({static_cast<const char*>(bytes), size});
  });
}

garfish_status garfish_cache_to_bytes(const garfish_cache* cache, garfish_buffer** bytes) {
  return create(bytes, [&] {
    const std::string text = from_c(cache).to_bytes();
    const garfish::Buffer buffer(text.size(), garfish::Device::cpu());
    std::ranges::copy(std::as_bytes(std::span(text)), buffer.data());
    return buffer;
  });
}

void garfish_cache_destroy(garfish_cache* cache) {
  delete cache;
}

garfish_status garfish_rms_norm(const garfish_matrix* x, const garfish_norm* norm, const garfish_matrix* y,
                                garfish_stream stream, const garfish_matrix* residual,
                                const garfish_matrix* sum) {
  return guarded([&] {
    garfish::rms_norm(from_c(GARFISH_ARGUMENT(x)), from_c(&GARFISH_ARGUMENT(norm)),
                      from_c(GARFISH_ARGUMENT(y)), stream, from_c(residual), from_c(sum));
  });
}

garfish_status garfish_linear_create(const garfish_weights* weights, garfish_dtype activation_dtype,
                                     garfish_device device, const garfish_linear_options* options,
                                     garfish_linear** layer) {
  return create(layer, [&] {
    return garfish::Linear(GARFISH_ARGUMENT(weights).value, DType{activation_dtype}, from_c(device),
                           from_c(options));
  });
}

garfish_status garfish_linear_create_over(const garfish_layer_spec* spec, const void* packed,
                                          size_t packed_size, garfish_device device,
                                          const garfish_linear_options* options, garfish_linear** layer) {
  return create(layer, [&] {
    return garfish::Linear(from_c(GARFISH_ARGUMENT(spec)), bytes(packed, packed_size), from_c(device),
                           from_c(options));
  });
}

garfish_status garfish_linear_clone(const garfish_linear* layer, garfish_linear** clone) {
  return create(clone, [&] { return GARFISH_ARGUMENT(layer).value; });
}

void garfish_linear_destroy(garfish_linear* layer) {
  delete layer;
}

garfish_status garfish_linear_rebind(garfish_linear* layer, const void* packed, size_t packed_size) {
  return guarded([&] {
    garfish::Linear& linear = GARFISH_ARGUMENT(layer).value;
    linear = linear.with_buffer(bytes(packed, packed_size));
  });
}

garfish_status garfish_linear_settle(garfish_linear* layer) {
  return guarded([&] {
    garfish::Linear& linear = GARFISH_ARGUMENT(layer).value;
    linear = linear.settled();
  });
}

garfish_status garfish_linear_workspace_size(const garfish_linear* layer, int64_t max_tokens, size_t* size) {
  return guarded([&] { GARFISH_ARGUMENT(size) = GARFISH_ARGUMENT(layer).value.workspace_size(max_tokens); });
}

garfish_status garfish_linear_forward(const garfish_linear* layer, const garfish_matrix* x,
                                      const garfish_matrix* y, void* workspace, size_t workspace_size,
                                      garfish_stream stream, const garfish_forward_options* options) {
  return guarded([&] {
    GARFISH_ARGUMENT(layer).value.forward(from_c(GARFISH_ARGUMENT(x)), from_c(GARFISH_ARGUMENT(y)),
                                          bytes(workspace, workspace_size), stream, from_c(options));
  });
}

garfish_status garfish_linear_get_spec(const garfish_linear* layer, garfish_layer_spec* spec) {
  return guarded([&] { GARFISH_ARGUMENT(spec) = to_c(GARFISH_ARGUMENT(layer).value.spec()); });
}

garfish_status garfish_linear_weights(const garfish_linear* layer, garfish_stream stream,
                                      garfish_weights** weights) {
  return create(weights, [&] { return GARFISH_ARGUMENT(layer).value.weights(stream); });
}

garfish_status garfish_tune(const garfish_layer_spec* spec, garfish_device device,
                            const garfish_linear_options* layer_options, const garfish_tune_options* options,
                            bool* complete) {
  return garfish::detail::tune_spec(spec, device, layer_options, options, complete);
}

garfish_status garfish_linear_is_tuned(const garfish_linear* layer, int64_t tokens, bool* is_tuned) {
  return guarded([&] { GARFISH_ARGUMENT(is_tuned) = GARFISH_ARGUMENT(layer).value.is_tuned(tokens); });
}
