// The C interface to the weights of linear layers, and to the functions that make them.

#include "c/calls.hpp"
#include "c/values.hpp"
#include "garfish/quantize.hpp"
#include "garfish/shard.hpp"
#include "weights/view.hpp"

using garfish::detail::create;
using garfish::detail::from_c;
using garfish::detail::guarded;
using garfish::detail::to_c;

namespace {

std::vector<garfish::Weights> values_of(const garfish_weights* const* layers, size_t count) {
  std::vector<garfish::Weights> values;
  for (const garfish_weights* layer : std::span(&GARFISH_ARGUMENT(layers), count))
    values.push_back(GARFISH_ARGUMENT(layer).value);
  return values;
}

}  // namespace

garfish_status garfish_weights_create(const garfish_weights_parts* parts, garfish_weights** weights) {
  return create(weights, [&] {
    garfish::Weights views = from_c(GARFISH_ARGUMENT(parts));
    const garfish::detail::WeightsView checked(views);
    return views;
  });
}

garfish_status garfish_weights_get_parts(const garfish_weights* weights, garfish_weights_parts* parts) {
  return guarded([&] { GARFISH_ARGUMENT(parts) = to_c(GARFISH_ARGUMENT(weights).value); });
}

garfish_status garfish_weights_to(const garfish_weights* weights, garfish_device device,
                                  garfish_stream stream, garfish_weights** result) {
  return create(result, [&] { return GARFISH_ARGUMENT(weights).value.to(from_c(device), stream); });
}

void garfish_weights_destroy(garfish_weights* weights) {
  delete weights;
}

garfish_status garfish_weights_slice(const garfish_weights* weights, garfish_axis axis, int64_t begin,
                                     int64_t end, garfish_stream stream, garfish_weights** part) {
  return create(part, [&] {
    return garfish::slice(GARFISH_ARGUMENT(weights).value, garfish::Axis{axis}, begin, end, stream);
  });
}

garfish_status garfish_weights_fuse(const garfish_weights* const* layers, size_t count, garfish_stream stream,
                                    garfish_weights** fused) {
  return create(fused, [&] { return garfish::fuse(values_of(layers, count), stream); });
}

garfish_status garfish_weights_can_fuse(const garfish_weights* const* layers, size_t count,
                                        garfish_stream stream, bool* can_fuse) {
  return guarded([&] { GARFISH_ARGUMENT(can_fuse) = garfish::can_fuse(values_of(layers, count), stream); });
}

garfish_status garfish_weights_gated(const garfish_weights* gate, const garfish_weights* up,
                                     const garfish_gate* formula, garfish_stream stream,
                                     garfish_weights** gated) {
  return create(gated, [&] {
    return garfish::gated(GARFISH_ARGUMENT(gate).value, GARFISH_ARGUMENT(up).value,
                          formula != nullptr ? from_c(*formula) : garfish::Gate(), stream);
  });
}

garfish_status garfish_quantize(const garfish_matrix* dense, const garfish_scheme* scheme,
                                garfish_method method, garfish_stream stream, garfish_weights** weights) {
  return create(weights, [&] {
    return garfish::quantize(from_c(GARFISH_ARGUMENT(dense)), from_c(GARFISH_ARGUMENT(scheme)),
                             garfish::QuantizeMethod{method}, stream);
  });
}

garfish_status garfish_dequantize(const garfish_weights* weights, const garfish_matrix* dense,
                                  garfish_stream stream) {
  return guarded(
      [&] { garfish::dequantize(GARFISH_ARGUMENT(weights).value, from_c(GARFISH_ARGUMENT(dense)), stream); });
}
