// The C interface to linear layers: their packing, their norms and their tuning.

#include "c/calls.hpp"
#include "c/values.hpp"
#include "garfish/garfish.h"

using garfish::DType;
using garfish::detail::bytes;
using garfish::detail::create;
using garfish::detail::from_c;
using garfish::detail::guarded;
using garfish::detail::to_c;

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
