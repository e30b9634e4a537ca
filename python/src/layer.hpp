#pragma once

// What the bindings of `Linear` and `Experts` have in common.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "arrays.hpp"
#include "garfish/experts.hpp"
#include "garfish/linear.hpp"

namespace garfish::python {

/// What Python knows as Linear or as Experts.
template <class Layer>
struct Held {
  Layer layer;
  LinearOptions options;
  std::optional<Borrowed> packed;  ///< Where `layer` runs over the caller's memory.
};

using CachePath = std::optional<std::filesystem::path>;

inline LinearOptions options_of(bool batch_invariant, bool dependent_launch, bool portable,
                                const CachePath& cache) {
  return {.dependent_launch = dependent_launch,
          .portable = portable,
          .batch_invariant = batch_invariant,
          .cache = cache ? TuningCache::open(*cache) : TuningCache()};
}

/// The end of the signature of a function that takes the arguments of `options_of`.
inline std::string with_layer_options(const std::string& start, const std::string& result) {
  return start +
         ", *, batch_invariant: bool = False, dependent_launch: bool = True, portable: bool = False, "
         "cache: str | os.PathLike[str] | None = None) -> " +
         result;
}

template <class Layer>
Held<Layer> with_buffer(const Held<Layer>& held, const ArrayLike& packed) {
  const Borrowed buffer("packed", packed);
  return {held.layer.with_buffer(buffer.bytes_on(held.layer.device())), held.options, buffer};
}

template <class Layer>
std::vector<std::string> tactic_names(const Held<Layer>& held, std::int64_t tokens) {
  std::vector<std::string> names;
  for (const Tactic& tactic : held.layer.tactics(tokens)) names.push_back(tactic.name());
  return names;
}

template <class Layer>
Held<Layer> with_tactic(const Held<Layer>& held, const std::string& name) {
  const std::vector<Tactic> tactics = held.layer.tactics(1);
  const auto found = std::ranges::find(tactics, name, &Tactic::name);
  if (found == tactics.end())
    refuse("this layer has no tactic " + std::string(nb::repr(nb::cast(name)).c_str()));
  return {held.layer.with_tactic(*found), held.options, held.packed};
}

/// A class with the members that do not depend on what the layer computes.
template <class Layer, class Spec>
nb::class_<Held<Layer>> bind_layer(nb::module_& module, const char* name, const std::string& spec_name,
                                   const char* summary) {
  using Self = Held<Layer>;
  const auto of_spec = [](const Spec& spec, const std::string& device, bool batch_invariant,
                          bool dependent_launch, bool portable, const CachePath& cache) {
    const LinearOptions options = options_of(batch_invariant, dependent_launch, portable, cache);
    return Self{Layer(spec, Device::parse(device), options), options, {}};
  };
  return nb::class_<Self>(module, name, summary)
      .def_static(
          "of_spec", of_spec, "spec"_a, "device"_a, nb::kw_only(), "batch_invariant"_a = false,
          "dependent_launch"_a = true, "portable"_a = false, "cache"_a = nb::none(), WithoutGil(),
          nb::sig(with_layer_options("def of_spec(spec: " + spec_name + ", device: str", name).c_str()),
          "A layer that has its tactics and no weights, for `with_buffer` and `tune`.")
      .def_prop_ro(
          "spec", [](const Self& self) { return self.layer.spec(); }, "That of its packed buffer.")
      .def_prop_ro(
          "device", [](const Self& self) { return self.layer.device().name(); }, "cpu or cuda:INDEX.")
      .def(
          "workspace_size",
          [](const Self& self, std::int64_t max_tokens) { return self.layer.workspace_size(max_tokens); },
          "max_tokens"_a, "Bytes that are enough for every call with up to so many rows.")
      .def(
          "tactic", [](const Self& self, std::int64_t tokens) { return self.layer.tactic(tokens).name(); },
          "tokens"_a, "How a call with so many rows is run, in words whose form may change in any version.")
      .def("tactics", &tactic_names<Layer>, "tokens"_a,
           "Every way to run this layer, the most promising for so many rows first.")
      .def("with_tactic", &with_tactic<Layer>, "name"_a,
           "This layer held to one of its `tactics`. Its workspace size may differ.");
}

}  // namespace garfish::python
