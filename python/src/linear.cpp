#include "calls.hpp"

namespace garfish::python {
namespace {

using Self = Held<Linear>;

void construct(Self* self, const Weights& weights, const std::string& dtype,
               const std::optional<std::string>& device, bool batch_invariant, bool dependent_launch,
               bool portable, const CachePath& cache) {
  const DType type = float_dtype(dtype);
  const nb::gil_scoped_release unlocked;
  const LinearOptions options = options_of(batch_invariant, dependent_launch, portable, cache);
  new (self)
      Self{Linear(weights, type, device ? Device::parse(*device) : weights.device(), options), options, {}};
}

Self over_buffer(const Self& self, const ArrayLike& packed, bool settled) {
  Self result = with_buffer(self, packed);
  if (settled) result.layer = result.layer.settled();
  return result;
}

}  // namespace

void bind_linear(nb::module_& module) {
  const std::string signature = with_layer_options(
      "def __init__(self, weights: Weights, dtype: str, device: str | None = None", "None");
  bind_layer<Linear, LayerSpec>(
      module, "Linear", "LayerSpec",
      "A layer packed for one device. It is immutable, and threads and streams may share it.")
      .def("__init__", &construct, "weights"_a, "dtype"_a, "device"_a = nb::none(), nb::kw_only(),
           "batch_invariant"_a = false, "dependent_launch"_a = true, "portable"_a = false,
           "cache"_a = nb::none(), nb::sig(signature.c_str()),
           "Packs `weights` on `device`, or on their own, for activations of `dtype`: f16, bf16, or the\n"
           "type of dense weights. `batch_invariant` gives a row the same bits in any batch. `cache` is\n"
           "a file of tuned tactics to use instead of the user's. Without `dependent_launch`, a call on\n"
           "Hopper waits for the kernel before it to end. `portable` uses the code that serves any GPU or\n"
           "CPU, even where there is faster code for this one.")
      .def("with_buffer", &over_buffer, "packed"_a, nb::kw_only(), "settled"_a = false,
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
          "scheme", [](const Self& self) { return self.layer.spec().scheme; }, "That of the weights.")
      .def_prop_ro(
          "outputs", [](const Self& self) { return self.layer.spec().outputs; }, "N.")
      .def_prop_ro(
          "inputs", [](const Self& self) { return self.layer.spec().inputs; }, "K.")
      .def_prop_ro(
          "dtype", [](const Self& self) { return std::string(name(self.layer.spec().activation_dtype)); },
          "That of x and of the result.")
      .def(
          "weights", [](const Self& self) { return self.layer.weights(); }, WithoutGil(),
          "Unpacks the weights on the layer's device, without loss.");
}

}  // namespace garfish::python
