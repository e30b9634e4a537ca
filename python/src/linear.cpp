#include "garfish/linear.hpp"

#include <nanobind/stl/filesystem.h>

#include <bit>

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

nb::object call(const Layer& layer, const ArrayLike& x, const OptionalArray& out,
                const OptionalArray& workspace, std::uintptr_t stream_handle, const Alpha& alpha,
                const OptionalArray& input_scales, bool swizzled_scales) {
  return multiply(nullptr, layer, x, out, workspace, stream_handle, alpha, input_scales, swizzled_scales);
}

/// An x of bytes is rounded already, as the scheme says.
ConstMatrix input_of(const Borrowed& x, const LayerSpec& spec) {
  const InputRounding rounding = spec.scheme.input_rounding;
  if (x.matrix().dtype != DType::uint8 || rounding == InputRounding::none) return x.matrix();
  ConstMatrix rounded =
      viewed_as(x.matrix(), rounding == InputRounding::nvfp4 ? DType::e2m1 : DType::e4m3, "x");
  if (rounded.dtype == DType::e2m1 && rounded.columns == spec.inputs + 1) rounded.columns = spec.inputs;
  return rounded;
}

/// Scalars of array libraries count, by their empty shape.
bool is_number(nb::handle object) {
  if (nb::isinstance<nb::float_>(object)) return true;
  return PyNumber_Check(object.ptr()) != 0 && nb::len(nb::getattr(object, "shape", nb::tuple())) == 0;
}

/// `ForwardOptions`, with the arrays that they point to.
class CallOptions {
 public:
  CallOptions(const Alpha& alpha, const OptionalArray& input_scales, bool swizzled_scales, Device device,
              Stream stream)
      : options_{.swizzled_scales = swizzled_scales} {
    if (is_number(alpha)) {
      options_.alpha = nb::cast<float>(alpha);
    } else {
      const Matrix& matrix = alpha_.emplace("alpha", alpha, Access::read, stream).matrix();
      if (matrix.dtype != DType::f32 || matrix.rows * matrix.columns != 1 || matrix.device != device)
        refuse("alpha must be a number, or [1] of f32 on " + device.name());
      options_.device_alpha = static_cast<const float*>(matrix.data);
    }
    if (input_scales) {
      options_.input_scales = scales_.emplace("input_scales", *input_scales, Access::read, stream).matrix();
      if (options_.input_scales.dtype == DType::uint8) options_.input_scales.dtype = DType::e4m3;
    }
  }

  [[nodiscard]] const ForwardOptions& get() const { return options_; }

 private:
  ForwardOptions options_;
  std::optional<Borrowed> alpha_;
  std::optional<Borrowed> scales_;
};

}  // namespace

nb::object multiply(const Communicator* communicator, const Layer& layer, const ArrayLike& x,
                    const OptionalArray& out, const OptionalArray& workspace, std::uintptr_t stream_handle,
                    const Alpha& alpha, const OptionalArray& input_scales, bool swizzled_scales) {
  const Linear& linear = layer.linear;
  const Device device = linear.device();
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed borrowed("x", x, Access::read, stream);
  const ConstMatrix input = input_of(borrowed, linear.spec());
  const CallOptions options(alpha, input_scales, swizzled_scales, device, stream);
  Shape shape(borrowed.shape().begin(), borrowed.shape().end());
  shape.back() = linear.spec().outputs;
  const Output output(out, linear.spec().activation_dtype, shape, device, stream);
  std::optional<Borrowed> given;
  if (workspace) given.emplace("workspace", *workspace, Access::write, stream);
  {
    const nb::gil_scoped_release unlocked;
    const Buffer own = given ? Buffer() : Buffer(linear.workspace_size(input.rows), device);
    const std::span<std::byte> scratch = given ? given->bytes_on(device) : own.bytes();
    const bool waits = !out || !workspace;
    if (communicator != nullptr) {
      communicator->forward(linear, input, output.matrix(), scratch, stream, options.get());
      if (waits) communicator->wait(stream);
    } else {
      linear.forward(input, output.matrix(), scratch, stream, options.get());
      if (waits) synchronize(device, stream);
    }
  }
  return output.to_python();
}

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
      .def("__call__", &call, GARFISH_MULTIPLY_ARGUMENTS("def __call__(self, "),
           "Computes alpha * (x * pre_scale) @ W.T + bias for x [...,K], into `out` or else a new Array.\n"
           "`stream` is a cudaStream_t. Given both `out` and a `workspace` of uint8, a call to a GPU only\n"
           "enqueues work, and the arrays must outlive that; otherwise it allocates them and waits.\n"
           "`alpha` may be [1] of f32 on the layer's device. If the scheme rounds activations, x may come\n"
           "rounded, as e4m3 or as bytes, with its `input_scales`; NVFP4's may be `swizzled_scales`.")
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
