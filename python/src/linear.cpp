#include "garfish/linear.hpp"

#include <nanobind/stl/filesystem.h>

#include "layer.hpp"

namespace garfish::python {
namespace {

using CachePath = std::optional<std::filesystem::path>;

LinearOptions options_of(bool batch_invariant, const CachePath& cache) {
  return {.batch_invariant = batch_invariant, .cache = cache ? TuningCache::open(*cache) : TuningCache()};
}

void construct(Layer* self, const Weights& weights, const std::string& dtype,
               const std::optional<std::string>& device, bool batch_invariant, const CachePath& cache) {
  const DType type = float_dtype(dtype);
  const nb::gil_scoped_release unlocked;
  const LinearOptions options = options_of(batch_invariant, cache);
  new (self)
      Layer{Linear(weights, type, device ? Device::parse(*device) : weights.device(), options), options, {}};
}

Layer of_spec(const LayerSpec& spec, const std::string& device, bool batch_invariant,
              const CachePath& cache) {
  const LinearOptions options = options_of(batch_invariant, cache);
  return {Linear(spec, Device::parse(device), options), options, {}};
}

Layer with_buffer(const Layer& layer, const ArrayLike& packed, bool settled) {
  const Borrowed buffer("packed", packed);
  const Linear linear = layer.linear.with_buffer(buffer.bytes_on(layer.linear.device()));
  return {settled ? linear.settled() : linear, layer.options, buffer};
}

/// `multiply` with no communicator.
template <class... Arguments>
auto on_one_device(nb::object (*function)(const Communicator*, Arguments...)) {
  return [function](Arguments... arguments) { return function(nullptr, arguments...); };
}

}  // namespace

void bind_linear(nb::module_& module) {
  nb::class_<Layer>(module, "Linear",
                    "A layer packed for one device. It is immutable, and threads and streams may share it.")
      .def("__init__", &construct, "weights"_a, "dtype"_a, "device"_a = nb::none(), nb::kw_only(),
           "batch_invariant"_a = false, "cache"_a = nb::none(),
           nb::sig("def __init__(self, weights: Weights, dtype: str, device: str | None = None, *, "
                   "batch_invariant: bool = False, cache: str | os.PathLike[str] | None = None) -> None"),
           "Packs `weights` on `device`, or on their own, for activations of `dtype`: f16, bf16, or the\n"
           "type of dense weights. `batch_invariant` gives a row the same bits in any batch. `cache` is\n"
           "a file of tuned tactics to use instead of the user's.")
      .def_static("of_spec", &of_spec, "spec"_a, "device"_a, nb::kw_only(), "batch_invariant"_a = false,
                  "cache"_a = nb::none(), WithoutGil(),
                  nb::sig("def of_spec(spec: LayerSpec, device: str, *, batch_invariant: bool = False, "
                          "cache: str | os.PathLike[str] | None = None) -> Linear"),
                  "A layer that has its tactics and no weights, for `with_buffer` and `tune`.")
      .def("with_buffer", &with_buffer, "packed"_a, nb::kw_only(), "settled"_a = false,
           "This layer over an array that `pack` fills, and which it keeps alive. It reads the array in\n"
           "stream order. If `settled`, it loads weights while the kernel before it is still running, so\n"
           "that kernel must not be writing them.")
      .def("__call__", on_one_device(&multiply), GARFISH_MULTIPLY_ARGUMENTS("def __call__(self, "),
           "Computes alpha * (x * pre_scale) @ W.T + bias for x [...,K], into `out` or else a new Array.\n"
           "`stream` is a cudaStream_t. Given both `out` and a `workspace` of uint8, a call to a GPU only\n"
           "enqueues work, and the arrays must outlive that; otherwise it allocates them and waits.\n"
           "`alpha` may be [1] of f32 on the layer's device. If the scheme rounds activations, x may come\n"
           "rounded, as e4m3 or as bytes, with its `input_scales`; NVFP4's may be `swizzled_scales`.\n\n"
           "With a `norm` it multiplies the norm of x, or that of x + `input_residual`, which `input_sum` "
           "gets.\n"
           "`activation` follows the bias. A gated layer gives N/2 columns, unless it is called `ungated`.\n"
           "`residual` is added last, and may be `out`, or one row for all. `normed` gets the result's\n"
           "`next_norm`. The result is of `dtype`, unless `out_dtype` is f32.")
      .def_prop_ro(
          "spec", [](const Layer& layer) { return layer.linear.spec(); }, "That of its packed buffer.")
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
}

}  // namespace garfish::python
