#include "garfish/linear.hpp"

#include <nanobind/stl/filesystem.h>

#include <bit>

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
    const bool waits = !out || !workspace;
    if (communicator != nullptr) {
      communicator->forward(linear, input.matrix(), output.matrix(), scratch, stream, {.alpha = alpha});
      if (waits) communicator->wait(stream);
    } else {
      linear.forward(input.matrix(), output.matrix(), scratch, stream, {.alpha = alpha});
      if (waits) synchronize(device, stream);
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
}

}  // namespace garfish::python
