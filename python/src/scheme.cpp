#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <array>

#include "bindings.hpp"
#include "garfish/names.hpp"

namespace garfish::python {
namespace {

std::string_view zero_kind_of(const Scheme& scheme) {
  return zero_kind_names.at(static_cast<std::size_t>(scheme.zero_kind));
}

std::string_view input_rounding_of(const Scheme& scheme) {
  return input_rounding_names.at(static_cast<std::size_t>(scheme.input_rounding));
}

void construct(Scheme* self, const std::string& name, std::optional<std::int32_t> group_size,
               const std::optional<std::string>& zero_kind, const std::optional<std::string>& input_rounding,
               std::optional<std::int32_t> group_outputs) {
  Scheme& scheme = *new (self) Scheme(Scheme::parse(name));
  scheme.group_size = group_size.value_or(scheme.group_size);
  scheme.group_outputs = group_outputs.value_or(scheme.group_outputs);
  if (zero_kind) scheme.zero_kind = static_cast<ZeroKind>(choose("zero_kind", *zero_kind, zero_kind_names));
  if (input_rounding) {
    scheme.input_rounding =
        static_cast<InputRounding>(choose("input_rounding", *input_rounding, input_rounding_names));
  }
}

using SchemeState = std::tuple<std::string, std::int32_t, std::string, std::string, std::int32_t>;

SchemeState state_of(const Scheme& scheme) {
  return SchemeState(scheme.name(), scheme.group_size, zero_kind_of(scheme), input_rounding_of(scheme),
                     scheme.group_outputs);
}

/// The call that makes this scheme, without the arguments that its name implies.
std::string represent(const Scheme& scheme) {
  const Scheme implied = Scheme::parse(scheme.name());
  std::string text = "Scheme('" + scheme.name() + "'";
  if (scheme.group_size != implied.group_size) text += ", group_size=" + std::to_string(scheme.group_size);
  if (scheme.zero_kind != implied.zero_kind) text.append(", zero_kind='").append(zero_kind_of(scheme)) += "'";
  if (scheme.input_rounding != implied.input_rounding) {
    text.append(", input_rounding='").append(input_rounding_of(scheme)) += "'";
  }
  if (scheme.group_outputs != implied.group_outputs) {
    text += ", group_outputs=" + std::to_string(scheme.group_outputs);
  }
  return text + ")";
}

}  // namespace

std::size_t choose(std::string_view argument, const std::string& name,
                   std::span<const std::string_view> names) {
  if (const auto found = std::ranges::find(names, name); found != names.end()) return found - names.begin();
  std::string message =
      std::string(argument) + " is " + nb::repr(nb::cast(name)).c_str() + " but must be one of";
  for (const std::string_view each : names) message.append(each == names.front() ? " " : ", ").append(each);
  refuse(message);
}

DType float_dtype(const std::string& name) {
  static constexpr auto names = std::to_array<std::string_view>({"f32", "f16", "bf16"});
  return static_cast<DType>(choose("dtype", name, names));
}

Scheme scheme_of(const SchemeLike& scheme) {
  const auto* name = std::get_if<std::string>(&scheme);
  return name != nullptr ? Scheme::parse(*name) : std::get<Scheme>(scheme);
}

void bind_scheme(nb::module_& module) {
  nb::class_<Scheme>(module, "Scheme",
                     "What a layer's numbers mean. Its name alone will do wherever one is wanted.")
      .def("__init__", &construct, "name"_a, nb::kw_only(), "group_size"_a = nb::none(),
           "zero_kind"_a = nb::none(), "input_rounding"_a = nb::none(), "group_outputs"_a = nb::none(),
           "`name` is w4a16, w8a16, w4a8, w4a8-fast, fp8, fp8a16, nvfp4, nvfp4a16, mxfp4a16, f32, tf32, f16\n"
           "or bf16. The other arguments replace what it implies: for integers, symmetric groups of 128.")
      .def_prop_ro("name", &Scheme::name, "As the constructor takes it.")
      .def_ro("group_size", &Scheme::group_size, "Consecutive inputs that share a scale; 0 for a whole row.")
      .def_prop_ro("zero_kind", &zero_kind_of, "symmetric, point or offset.")
      .def_prop_ro("input_rounding", &input_rounding_of,
                   "none, fp8_static, fp8_per_token, fp8_per_group, fp8_per_group_pow2 or nvfp4.")
      .def_ro("group_outputs", &Scheme::group_outputs,
              "Consecutive outputs that share their scales; 0 for all.")
      .def_prop_ro("is_dense", &Scheme::is_dense, "Whether weights are plain numbers, with no scales.")
      .def(
          "__eq__", [](const Scheme& one, const Scheme& other) { return one == other; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Scheme& scheme) { return nb::hash(nb::cast(state_of(scheme))); })
      .def("__repr__", &represent)
      .def("__getstate__", &state_of)
      .def("__setstate__", [](Scheme* self, const SchemeState& state) {
        std::apply([self](const auto&... settings) { construct(self, settings...); }, state);
      });
}

}  // namespace garfish::python
