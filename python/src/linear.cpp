#include "garfish/linear.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <sstream>

#include "garfish/tuning.hpp"
#include "layer.hpp"

namespace garfish::python {
namespace {

void construct(Layer* self, const Weights& weights, const std::string& dtype,
               const std::optional<std::string>& device, bool batch_invariant,
               const std::optional<std::filesystem::path>& cache) {
  const DType type = float_dtype(dtype);
  const nb::gil_scoped_release unlocked;
  const LinearOptions options{.batch_invariant = batch_invariant,
                              .cache = cache ? TuningCache::open(*cache) : TuningCache()};
  new (self)
      Layer{Linear(weights, type, device ? Device::parse(*device) : weights.device(), options), options, {}};
}

nb::object call(const Layer& layer, const ArrayLike& x, const OptionalArray& out,
                const OptionalArray& workspace, std::uintptr_t stream_handle, float alpha) {
  return multiply(nullptr, layer, x, out, workspace, stream_handle, alpha);
}

TuningReport tune_layer(const Layer& layer, std::int64_t max_tokens, double budget_seconds, bool retune) {
  const auto heed_interrupts = [](std::int64_t, std::size_t, std::size_t) {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  return tune(layer.linear.spec(), layer.linear.device(), layer.options,
              {.max_tokens = max_tokens,
               .budget_seconds = budget_seconds,
               .retune = retune,
               .progress = heed_interrupts});
}

void bind_tuning(nb::module_& module) {
  nb::class_<TunedRange>(module, "TunedRange", "The fastest tactic for one range of token counts.")
      .def_ro("first_tokens", &TunedRange::first_tokens, "The least count that the tactic serves.")
      .def_ro("tokens", &TunedRange::tokens, "The greatest, and the one that was timed.")
      .def_ro("tactic", &TunedRange::tactic, "Its name, whose form may change in any version.")
      .def_ro("us", &TunedRange::us, "Microseconds for a call.")
      .def_ro("untuned_us", &TunedRange::untuned_us,
              "The same for the cost model's choice, unless that failed.");
  nb::class_<TuningReport>(module, "TuningReport", "What `tune` found.")
      .def_ro("ranges", &TuningReport::ranges, "In ascending order.")
      .def_ro("complete", &TuningReport::complete, "Whether the budget reached every range.")
      .def_ro("saved", &TuningReport::saved, "False if the cache's file could not be written.");
  const TuneOptions defaults;
  module.def("tune", &tune_layer, "layer"_a, nb::kw_only(), "max_tokens"_a = defaults.max_tokens,
             "budget_seconds"_a = defaults.budget_seconds, "retune"_a = defaults.retune, WithoutGil(),
             "Times the layer's tactics and adds the fastest to its cache, for such layers made afterwards.");
}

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

/// What garfish.torch needs to keep a packed buffer in a tensor. The package does not export these.
void bind_packing(nb::module_& module) {
  module.def(
      "describe", &describe_layer, "weights"_a, "dtype"_a, "batch_invariant"_a,
      "Words that say what such a layer is, which begin with the version, N and K; and its packed size.");
  module.def("pack", &pack_into, "weights"_a, "dtype"_a, "packed"_a, "Fills an array of bytes, and waits.");
  module.def("attach", &attach, "description"_a, "packed"_a, "settled"_a, "A layer over such an array.");
}

}  // namespace

nb::object multiply(const Communicator* communicator, const Layer& layer, const ArrayLike& x,
                    const OptionalArray& out, const OptionalArray& workspace, std::uintptr_t stream_handle,
                    float alpha) {
  const Linear& linear = layer.linear;
  const Device device = linear.device();
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed input("x", x, Access::read, stream);
  Shape shape(input.shape().begin(), input.shape().end());
  shape.back() = linear.spec().outputs;
  const Output output(out, linear.spec().activation_dtype, shape, device, stream);
  std::optional<Borrowed> given;
  if (workspace) given.emplace("workspace", *workspace, Access::write, stream);
  {
    const nb::gil_scoped_release unlocked;
    const Buffer own = given ? Buffer() : Buffer(linear.workspace_size(input.matrix().rows), device);
    const std::span<std::byte> scratch = given ? given->bytes_on(device) : own.bytes();
    if (communicator != nullptr) {
      communicator->forward(linear, input.matrix(), output.matrix(), scratch, stream, {.alpha = alpha});
    } else {
      linear.forward(input.matrix(), output.matrix(), scratch, stream, {.alpha = alpha});
    }
    if (!out || !workspace) {
      synchronize(device, stream);
      if (communicator != nullptr) communicator->check();
    }
  }
  return output.to_python();
}

void bind_linear(nb::module_& module) {
  nb::class_<Layer>(module, "Linear", nb::is_weak_referenceable(),
                    "A layer packed for one device. It is immutable, and threads and streams may share it.")
      .def("__init__", &construct, "weights"_a, "dtype"_a, "device"_a = nb::none(), nb::kw_only(),
           "batch_invariant"_a = false, "cache"_a = nb::none(),
           nb::sig("def __init__(self, weights: Weights, dtype: str, device: str | None = None, *, "
                   "batch_invariant: bool = False, cache: str | os.PathLike[str] | None = None) -> None"),
           "Packs `weights` on `device`, or on their own, for activations of `dtype`: f16, bf16, or the\n"
           "type of dense weights. `batch_invariant` gives a row the same bits in any batch. `cache` is\n"
           "a file of tuned tactics to use instead of the user's.")
      .def("__call__", &call, "x"_a, nb::kw_only(), "out"_a = nb::none(), "workspace"_a = nb::none(),
           "stream"_a = 0, "alpha"_a = 1.0F,
           nb::sig("def __call__(self, x: garfish._protocols.SupportsDLPack, *, "
                   "out: garfish._protocols.SupportsDLPack | None = None, "
                   "workspace: garfish._protocols.SupportsDLPack | None = None, stream: int = 0, "
                   "alpha: float = 1.0) -> typing.Any"),
           "Computes alpha * (x * pre_scale) @ W.T + bias for x [...,K], into `out` or else a new Array.\n"
           "`stream` is a cudaStream_t. Given both `out` and a `workspace` of uint8, a call to a GPU only\n"
           "enqueues work, and the arrays must outlive that; otherwise it allocates them and waits.")
      .def_prop_ro(
          "scheme", [](const Layer& layer) { return layer.linear.spec().scheme; }, "That of the weights.")
      .def_prop_ro(
          "outputs", [](const Layer& layer) { return layer.linear.spec().outputs; }, "N.")
      .def_prop_ro(
          "inputs", [](const Layer& layer) { return layer.linear.spec().inputs; }, "K.")
      .def_prop_ro(
          "dtype", [](const Layer& layer) { return std::string(name(layer.linear.spec().activation_dtype)); },
          "That of x and of the result.")
      .def_prop_ro(
          "device", [](const Layer& layer) { return layer.linear.device().name(); }, "cpu or cuda:INDEX.")
      .def(
          "workspace_size",
          [](const Layer& layer, std::int64_t max_tokens) { return layer.linear.workspace_size(max_tokens); },
          "max_tokens"_a, "Bytes that are enough for every call with up to so many rows.")
      .def(
          "tactic",
          [](const Layer& layer, std::int64_t tokens) { return layer.linear.tactic(tokens).name(); },
          "tokens"_a, "How a call with so many rows is run, in words whose form may change in any version.")
      .def(
          "weights", [](const Layer& layer) { return layer.linear.weights(); }, WithoutGil(),
          "Unpacks the weights on the layer's device, without loss.");
  bind_tuning(module);
  bind_packing(module);
}

}  // namespace garfish::python
