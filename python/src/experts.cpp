#include "calls.hpp"

namespace garfish::python {
namespace {

using Self = Held<Experts>;

void construct(Self* self, const ExpertWeights& weights, const std::string& dtype, const std::string& device,
               bool batch_invariant, bool dependent_launch, bool portable, const CachePath& cache) {
  const DType type = float_dtype(dtype);
  const nb::gil_scoped_release unlocked;
  const LinearOptions options = options_of(batch_invariant, dependent_launch, portable, cache);
  new (self) Self{Experts(weights, type, Device::parse(device), options), options, {}};
}

}  // namespace

void bind_experts(nb::module_& module) {
  const std::string signature =
      with_layer_options("def __init__(self, weights: ExpertWeights, dtype: str, device: str", "None");
  bind_layer<Experts, ExpertsSpec>(
      module, "Experts", "ExpertsSpec",
      "A mixture of experts packed for one device. It is immutable, and threads and streams may share it.")
      .def("__init__", &construct, "weights"_a, "dtype"_a, "device"_a, nb::kw_only(),
           "batch_invariant"_a = false, "dependent_launch"_a = true, "portable"_a = false,
           "cache"_a = nb::none(), nb::sig(signature.c_str()),
           "Packs the experts on `device`, one at a time. The other arguments are as `Linear` takes them.")
      .def("with_buffer", &with_buffer<Experts>, "packed"_a,
           "This layer over an array that `pack_expert` fills, and which it keeps alive. It reads the array\n"
           "in stream order.")
      .def("__call__", on_one_device(&mix), GARFISH_MIX_ARGUMENTS("def __call__(self, "),
           "Gives each row of x [...,H] the weighted sum of its experts. `ids` is [...,top_k] of int32 or\n"
           "int64, and `weights` the same of f32, f16 or bf16. An id that is not among the layer's experts\n"
           "adds nothing. The host never reads either, so a captured call serves any routing. `out` may be\n"
           "x. The other arguments are as `Linear` takes them.")
      .def_prop_ro(
          "dtype", [](const Self& self) { return std::string(name(self.layer.spec().up.activation_dtype)); },
          "That of x and of the result.")
      .def(
          "expert", [](const Self& self, std::int32_t index) { return self.layer.expert(index); }, "index"_a,
          WithoutGil(), "Unpacks one expert on the layer's device, without loss.");
}

}  // namespace garfish::python
