#include "garfish/diagnostics.hpp"
#include "layer.hpp"

namespace garfish::python {
namespace {

template <class Layer, class Source>
Verification verify_layer(const Held<Layer>& held, const Source& weights, std::int64_t tokens) {
  return verify(held.layer, weights, tokens);
}

}  // namespace

void bind_verification(nb::module_& module) {
  nb::class_<Verification>(module, "Verification",
                           "How a layer's outputs compare with the float64 reference.")
      .def_ro("passed", &Verification::passed,
              "No output is unwritten or past its bound, and together they are no noisier than rounding.")
      .def_ro("worst_error", &Verification::worst_error, "The largest, as a fraction of its output's bound.")
      .def_ro("relative_error", &Verification::relative_error,
              "The norm of the errors over the norm that outputs have for such inputs.")
      .def_ro("compared", &Verification::compared, "Outputs compared. Large problems are sampled.")
      .def_ro("total", &Verification::total, "Outputs written.");
  module.def("verify", &verify_layer<Linear, Weights>, "layer"_a, "weights"_a, "tokens"_a, WithoutGil(),
             "Runs the layer on so many rows of seeded random input, and compares it with `weights`.");
  module.def("verify", &verify_layer<Experts, ExpertWeights>, "layer"_a, "weights"_a, "tokens"_a,
             WithoutGil(), "The same for experts, with a seeded random routing.");
}

}  // namespace garfish::python
