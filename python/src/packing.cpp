// What garfish.torch needs to keep a packed buffer in a tensor. The package does not export these.

#include <nanobind/stl/pair.h>

#include <sstream>

#include "layer.hpp"

namespace garfish::python {
namespace {

/// Visits every setting that a description holds. A new member of either struct stops this compiling.
template <class Visit>
void for_each_setting(LayerSpec& spec, LinearOptions& options, Visit visit) {
  auto& [scheme, outputs, inputs, activation_dtype, scale_dtype, has_pre_scale, has_bias, has_channel_scale,
         pre_scale_dtype, order_length] = spec;
  auto& [weight_type, group_size, zero_kind, input_rounding, group_outputs] = scheme;
  [&](auto&... settings) { (visit(settings), ...); }(
      outputs, inputs, activation_dtype, scale_dtype, has_pre_scale, has_bias, has_channel_scale,
      pre_scale_dtype, order_length, weight_type, group_size, zero_kind, input_rounding, group_outputs,
      options.batch_invariant);
}

std::pair<std::string, std::size_t> describe_layer(const Weights& weights, const std::string& dtype,
                                                   bool batch_invariant) {
  LayerSpec spec = LayerSpec::of(weights, float_dtype(dtype));
  LinearOptions options{.batch_invariant = batch_invariant};
  std::string description = version();
  for_each_setting(spec, options, [&](auto setting) {
    description.append(" ") += std::to_string(static_cast<std::int64_t>(setting));
  });
  return {description, spec.packed_size()};
}

Layer attach(const std::string& description, const ArrayLike& packed, bool settled) {
  std::istringstream words(description);
  std::string packer;
  words >> packer;
  LayerSpec spec;
  LinearOptions options;
  for_each_setting(spec, options, [&]<class Setting>(Setting& setting) {
    std::int64_t value = 0;
    words >> value;
    setting = static_cast<Setting>(value);
  });
  if (!words || packer != version()) refuse("this layer was not packed by Garfish " + std::string(version()));

  const Borrowed buffer("packed", packed);
  const Device device = buffer.matrix().device;
  const nb::gil_scoped_release unlocked;
  const Linear linear(spec, buffer.bytes_on(device), device, options);
  return {settled ? linear.settled() : linear, options, buffer};
}

void pack_into(const Weights& weights, const std::string& dtype, const ArrayLike& packed) {
  const DType type = float_dtype(dtype);
  const Borrowed buffer("packed", packed, Access::write);
  const Device device = buffer.matrix().device;
  const nb::gil_scoped_release unlocked;
  pack(weights, type, buffer.bytes_on(device), device);
  synchronize(device);
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.def(
      "describe", &describe_layer, "weights"_a, "dtype"_a, "batch_invariant"_a,
      "Words that say what such a layer is, which begin with the version, N and K; and its packed size.");
  module.def("pack", &pack_into, "weights"_a, "dtype"_a, "packed"_a, "Fills an array of bytes, and waits.");
  module.def("attach", &attach, "description"_a, "packed"_a, "settled"_a, "A layer over such an array.");
}

}  // namespace garfish::python
