#include "garfish/expert_weights.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.hpp"
#include "garfish/shard.hpp"
#include "interpreter.hpp"

namespace garfish::python {
namespace {

using MixtureState = std::tuple<std::int32_t, std::int32_t, std::string, bool, std::int32_t, std::int32_t>;

MixtureState state_of(const Mixture& mixture) {
  const auto& [experts, top_k, activation, weights_on_input, first_expert, all_experts] = mixture;
  return MixtureState(experts, top_k, name_of(activation), weights_on_input, first_expert, all_experts);
}

void construct_mixture(Mixture* self, std::int32_t experts, std::int32_t top_k, const std::string& activation,
                       bool weights_on_input, std::int32_t first_expert, std::int32_t all_experts) {
  new (self) Mixture{experts, top_k, activation_of(activation), weights_on_input, first_expert, all_experts};
}

/// The call that makes this mixture, without the arguments that have their defaults.
std::string represent(const Mixture& mixture) {
  std::string text =
      "Mixture(" + std::to_string(mixture.experts) + ", top_k=" + std::to_string(mixture.top_k);
  if (mixture.activation != Activation::none)
    text.append(", activation='").append(name_of(mixture.activation)) += "'";
  if (mixture.weights_on_input) text += ", weights_on_input=True";
  if (mixture.first_expert != 0) text += ", first_expert=" + std::to_string(mixture.first_expert);
  if (mixture.all_experts != 0) text += ", all_experts=" + std::to_string(mixture.all_experts);
  return text + ")";
}

void bind_mixture(nb::module_& module) {
  nb::class_<Mixture>(module, "Mixture", "Which experts a layer holds, and how it mixes them.")
      .def("__init__", &construct_mixture, "experts"_a, "top_k"_a, nb::kw_only(), "activation"_a = "none",
           "weights_on_input"_a = false, "first_expert"_a = 0, "all_experts"_a = 0,
           "The arguments are the attributes of the same names.")
      .def_ro_static("max_experts", &max_experts, "The most that one layer can hold.")
      .def_ro_static("max_top_k", &max_top_k, "The most routes that a token can have.")
      .def_ro("experts", &Mixture::experts, "How many this layer holds.")
      .def_ro("top_k", &Mixture::top_k, "The routes of each token.")
      .def_prop_ro(
          "activation", [](const Mixture& mixture) { return name_of(mixture.activation); },
          "Follows the up projection of experts that have no gate.")
      .def_ro("weights_on_input", &Mixture::weights_on_input,
              "Whether a route's weight multiplies the expert's input, as in Llama 4, and not its output.")
      .def_ro("first_expert", &Mixture::first_expert,
              "The id of this layer's first expert, where other ranks hold the rest.")
      .def_ro("all_experts", &Mixture::all_experts,
              "Of all ranks together, or 0 if this layer has them all. It only guides the choice of tactics.")
      .def(
          "__eq__", [](const Mixture& one, const Mixture& other) { return one == other; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Mixture& mixture) { return nb::hash(nb::cast(state_of(mixture))); })
      .def("__repr__", &represent)
      .def("__getstate__", &state_of)
      .def("__setstate__", [](Mixture* self, const MixtureState& state) {
        std::apply([self](const auto&... settings) { construct_mixture(self, settings...); }, state);
      });
}

using ExpertReader = nb::typed<nb::callable, Expert(std::int32_t index)>;

void construct_from_reader(ExpertWeights* self, const Mixture& mixture, const ExpertReader& reader) {
  const auto read = [function = SharedCallable(reader)](std::int32_t index) {
    const nb::gil_scoped_acquire locked;
    const nb::object result = function(nb::make_tuple(index));
    if (!nb::isinstance<Expert>(result)) {
      throw nb::type_error(("expert " + std::to_string(index) + " must be a garfish.Expert, which this " +
                            nb::inst_name(result).c_str() + " is not")
                               .c_str());
    }
    return nb::cast<Expert>(result);
  };
  new (self) ExpertWeights{mixture, read};
}

void construct_from_list(ExpertWeights* self, const Mixture& mixture, std::vector<Expert> experts) {
  if (std::ssize(experts) != mixture.experts) {
    refuse("there are " + std::to_string(experts.size()) + " experts but the mixture has " +
           std::to_string(mixture.experts));
  }
  new (self) ExpertWeights(ExpertWeights::of(std::move(experts), mixture));
}

Expert read_expert(const ExpertWeights& weights, std::int32_t index) {
  if (index < 0 || index >= weights.mixture.experts) {
    refuse("there is no expert " + std::to_string(index) + " among " +
           std::to_string(weights.mixture.experts));
  }
  return weights.expert(index);
}

ExpertWeights shard_experts(const ExpertWeights& weights, const std::string& axis, int rank, int ranks) {
  static constexpr auto axes = std::to_array<std::string_view>({"experts", "intermediate"});
  const auto along = static_cast<ExpertAxis>(choose("axis", axis, axes));
  const nb::gil_scoped_release unlocked;
  return shard(weights, along, rank, ranks);
}

}  // namespace

void bind_expert_weights(nb::module_& module) {
  bind_mixture(module);
  nb::class_<Expert>(module, "Expert", "An MLP that takes H inputs to I and back.")
      .def(nb::init<Weights, Weights>(), "up"_a, "down"_a, "See `gated` for joining a gate to `up`.")
      .def_prop_ro(
          "up", [](const Expert& expert) { return expert.up; }, "[2I,H] with a gate, or else [I,H].")
      .def_prop_ro("down", [](const Expert& expert) { return expert.down; }, "[H,I].");
  nb::class_<ExpertWeights>(module, "ExpertWeights",
                            "The experts of one layer. All have the schemes, shapes and parts of the first.")
      .def("__init__", &construct_from_reader, "mixture"_a, "experts"_a,
           "`experts(index)` is called whenever one is needed, so that no more than that need be in memory.")
      .def("__init__", &construct_from_list, "mixture"_a, "experts"_a, "Holds these experts.")
      .def_prop_ro(
          "mixture", [](const ExpertWeights& weights) { return weights.mixture; }, "How they are mixed.")
      .def("expert", &read_expert, "index"_a, WithoutGil(), "Reads one. Indices start at 0 on every rank.")
      .def("shard", &shard_experts, "axis"_a, "rank"_a, "ranks"_a,
           "A rank's share: some of the \"experts\", or a part of the \"intermediate\" size of each. Either "
           "way\n"
           "the ranks take the same x and routing, and their results add up.")
      .def("__repr__", [](const ExpertWeights& weights) {
        return "<garfish.ExpertWeights of " + represent(weights.mixture) + ">";
      });
}

}  // namespace garfish::python
