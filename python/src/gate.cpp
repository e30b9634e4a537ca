#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "bindings.hpp"
#include "garfish/activation.hpp"
#include "garfish/names.hpp"

namespace garfish::python {
namespace {

using GateState = std::tuple<std::string, float, float, float>;

std::string_view activation_name(const Gate& gate) {
  return name_of(gate.activation);
}

GateState state_of(const Gate& gate) {
  return GateState(activation_name(gate), gate.limit, gate.slope, gate.up_offset);
}

void construct(Gate* self, const std::string& activation, float limit, float slope, float up_offset) {
  new (self) Gate{activation_of(activation), limit, slope, up_offset};
}

}  // namespace

Activation activation_of(const std::string& name) {
  return static_cast<Activation>(choose("activation", name, activation_names));
}

std::string_view name_of(Activation activation) {
  return activation_names.at(static_cast<std::size_t>(activation));
}

void bind_gate(nb::module_& module) {
  const Gate defaults;
  nb::class_<Gate>(module, "Gate", "activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).")
      .def("__init__", &construct, "activation"_a = "silu", nb::kw_only(),
           "limit"_a.sig("float('inf')") = defaults.limit, "slope"_a = defaults.slope,
           "up_offset"_a = defaults.up_offset,
           "`activation` is silu, gelu, gelu_tanh, relu, relu2 or none. SiLU is g * sigmoid(slope * g).\n"
           "gpt-oss has a limit of 7, a slope of 1.702 and an offset of 1.")
      .def_prop_ro("activation", &activation_name, "As the constructor takes it.")
      .def_ro("limit", &Gate::limit, "Infinite if there is none.")
      .def_ro("slope", &Gate::slope, "Of SiLU's sigmoid.")
      .def_ro("up_offset", &Gate::up_offset, "Added to the clamped up projection.")
      .def(
          "__eq__", [](const Gate& one, const Gate& other) { return one == other; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Gate& gate) { return nb::hash(nb::cast(state_of(gate))); })
      .def("__repr__",
           [](const Gate& gate) {
             return nb::str("Gate({!r}, limit={:g}, slope={:g}, up_offset={:g})")
                 .format(activation_name(gate), gate.limit, gate.slope, gate.up_offset);
           })
      .def("__getstate__", &state_of)
      .def("__setstate__", [](Gate* self, const GateState& state) {
        std::apply([self](const auto&... settings) { construct(self, settings...); }, state);
      });
}

}  // namespace garfish::python
