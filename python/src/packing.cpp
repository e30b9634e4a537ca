// Layers in the caller's memory: what decides a packed buffer, and filling one.

#include <bit>
#include <sstream>

#include "arrays.hpp"
#include "garfish/experts.hpp"
#include "garfish/linear.hpp"

namespace garfish::python {
namespace {

/// A new member of any of these structs stops this compiling.
template <class Visit>
void for_each_setting(LayerSpec& spec, Visit visit) {
  auto& [scheme, outputs, inputs, activation_dtype, scale_dtype, has_pre_scale, has_bias, has_channel_scale,
         pre_scale_dtype, order_length, gate] = spec;
  auto& [weight_type, group_size, zero_kind, input_rounding, group_outputs] = scheme;
  [&](auto&... settings) { (visit(settings), ...); }(
      outputs, inputs, activation_dtype, scale_dtype, has_pre_scale, has_bias, has_channel_scale,
      pre_scale_dtype, order_length, weight_type, group_size, zero_kind, input_rounding, group_outputs);

  bool is_gated = gate.has_value();  // NOLINT(misc-const-correctness): a visit that reads text sets it.
  visit(is_gated);
  if (!is_gated) return;
  if (!gate) gate.emplace();
  auto& [activation, limit, slope, up_offset] = *gate;
  visit(activation);
  for (float* number : {&limit, &slope, &up_offset}) {
    auto bits = std::bit_cast<std::uint32_t>(*number);
    visit(bits);
    *number = std::bit_cast<float>(bits);
  }
}

template <class Visit>
void for_each_setting(ExpertsSpec& spec, Visit visit) {
  auto& [mixture, up, down] = spec;
  auto& [experts, top_k, activation, weights_on_input, first_expert, all_experts] = mixture;
  [&](auto&... settings) { (visit(settings), ...); }(experts, top_k, activation, weights_on_input,
                                                     first_expert, all_experts);
  for_each_setting(up, visit);
  for_each_setting(down, visit);
}

template <class Spec>
std::string to_text(Spec spec) {
  std::string text = version();
  for_each_setting(
      spec, [&](auto setting) { text.append(" ") += std::to_string(static_cast<std::int64_t>(setting)); });
  return text;
}

template <class Spec>
Spec checked(const Spec& spec) {
  static_cast<void>(spec.packed_size());
  return spec;
}

template <class Spec>
Spec from_text(const std::string& text) {
  std::istringstream words(text);
  std::string packer;
  words >> packer;
  Spec spec;
  for_each_setting(spec, [&]<class Setting>(Setting& setting) {
    std::int64_t value = 0;
    words >> value;
    setting = static_cast<Setting>(value);
  });
  if (!words || !words.eof() || packer != version())
    refuse("this layer was not packed by Garfish " + std::string(version()));
  return checked(spec);
}

void construct(LayerSpec* self, const SchemeLike& scheme_like, std::int64_t outputs, std::int64_t inputs,
               const std::string& dtype, const std::optional<std::string>& scale_dtype,
               const std::optional<std::string>& pre_scale_dtype, bool has_bias, bool has_channel_scale,
               std::int64_t order_length, const std::optional<Gate>& gate) {
  const Scheme scheme = scheme_of(scheme_like);
  new (self) LayerSpec(
      checked<LayerSpec>({.scheme = scheme,
                          .outputs = outputs,
                          .inputs = inputs,
                          .activation_dtype = float_dtype(dtype),
                          .scale_dtype = scheme.scale_dtype(float_dtype(scale_dtype.value_or(dtype))),
                          .has_pre_scale = pre_scale_dtype.has_value(),
                          .has_bias = has_bias,
                          .has_channel_scale = has_channel_scale,
                          .pre_scale_dtype = float_dtype(pre_scale_dtype.value_or("f32")),
                          .order_length = order_length,
                          .gate = gate}));
}

void pack_into(const Weights& weights, const std::string& dtype, const ArrayLike& packed,
               std::uintptr_t stream_handle) {
  const DType type = float_dtype(dtype);
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed buffer("packed", packed, Access::write, stream);
  const Device device = buffer.matrix().device;
  const nb::gil_scoped_release unlocked;
  pack(weights, type, buffer.bytes_on(device), device, stream);
}

void pack_expert(const Expert& expert, const ExpertsSpec& spec, std::int32_t index, const ArrayLike& packed,
                 std::uintptr_t stream_handle) {
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed buffer("packed", packed, Access::write, stream);
  const Device device = buffer.matrix().device;
  const nb::gil_scoped_release unlocked;
  pack(expert, spec, index, buffer.bytes_on(device), device, stream);
}

/// A class with the members that both kinds of spec have.
template <class Spec>
nb::class_<Spec> bind_spec(nb::module_& module, const char* name, const char* summary) {
  return nb::class_<Spec>(module, name, summary)
      .def_prop_ro("packed_size", &Spec::packed_size, "Bytes in the packed buffer.")
      .def("to_text", &to_text<Spec>, "For `from_text`. Like packed bytes, it serves this version alone.")
      .def_static("from_text", &from_text<Spec>, "text"_a, "Refuses the text of another version.")
      .def(
          "__eq__", [](const Spec& one, const Spec& other) { return one == other; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Spec& spec) { return nb::hash(nb::cast(to_text(spec))); })
      .def("__repr__", [name](const Spec& spec) {
        return "<garfish." + std::string(name) + " of " + spec.description() + ">";
      });
}

void bind_experts_spec(nb::module_& module) {
  bind_spec<ExpertsSpec>(module, "ExpertsSpec", "All that decides the packed buffer of a layer of experts.")
      .def(
          "__init__",
          [](ExpertsSpec* self, const Mixture& mixture, const LayerSpec& up, const LayerSpec& down) {
            new (self) ExpertsSpec(checked<ExpertsSpec>({mixture, up, down}));
          },
          "mixture"_a, "up"_a, "down"_a, "That of experts which do not exist yet.")
      .def_static(
          "of",
          [](const ExpertWeights& weights, const std::string& dtype) {
            const DType type = float_dtype(dtype);
            const nb::gil_scoped_release unlocked;
            return checked(ExpertsSpec::of(weights, type));
          },
          "weights"_a, "dtype"_a, "That of `weights`, for activations of `dtype`. It reads the first expert.")
      .def_ro("mixture", &ExpertsSpec::mixture, "Which experts the layer holds, and how it mixes them.")
      .def_ro("up", &ExpertsSpec::up, "That of every expert's up projection, with any gate.")
      .def_ro("down", &ExpertsSpec::down, "That of every expert's down projection.")
      .def_prop_ro("hidden_size", &ExpertsSpec::hidden_size, "H.")
      .def_prop_ro("intermediate_size", &ExpertsSpec::intermediate_size, "I.")
      .def_prop_ro(
          "dtype", [](const ExpertsSpec& spec) { return std::string(name(spec.up.activation_dtype)); },
          "That of x and of the result.")
      .def_prop_ro("expert_size", &ExpertsSpec::expert_size,
                   "Bytes of one expert. They lie in the packed buffer in order, with no gaps.");
}

void bind_layer_spec(nb::module_& module) {
  bind_spec<LayerSpec>(module, "LayerSpec", "All that decides the size and arrangement of a packed buffer.")
      .def("__init__", &construct, "scheme"_a, "outputs"_a, "inputs"_a, "dtype"_a, nb::kw_only(),
           "scale_dtype"_a = nb::none(), "pre_scale_dtype"_a = nb::none(), "has_bias"_a = false,
           "has_channel_scale"_a = false, "order_length"_a = 0, "gate"_a = nb::none(),
           "That of weights which do not exist yet. Their scales are of `dtype` unless `scale_dtype` or the\n"
           "scheme says otherwise, and they have a pre-scale if its type is given.")
      .def_static(
          "of",
          [](const Weights& weights, const std::string& dtype) {
            return checked(LayerSpec::of(weights, float_dtype(dtype)));
          },
          "weights"_a, "dtype"_a, "That of `weights`, for activations of `dtype`.")
      .def_ro("scheme", &LayerSpec::scheme, "That of the weights.")
      .def_ro("outputs", &LayerSpec::outputs, "N.")
      .def_ro("inputs", &LayerSpec::inputs, "K.")
      .def_prop_ro(
          "dtype", [](const LayerSpec& spec) { return std::string(name(spec.activation_dtype)); },
          "That of x and of the result.")
      .def_prop_ro(
          "gate", [](const LayerSpec& spec) { return spec.gate; }, "That of the weights.")
      .def(
          "with_gate",
          [](LayerSpec spec, const std::optional<Gate>& gate) {
            spec.gate = gate;
            return checked(spec);
          },
          "gate"_a.none(), "This with another gate, or with none. All gates share their packed bytes.")
      .def_prop_ro("y_columns", &LayerSpec::y_columns, "N, or N/2 if the layer is gated.");
}

}  // namespace

void bind_packing(nb::module_& module) {
  bind_layer_spec(module);
  bind_experts_spec(module);
  module.def(
      "pack", &pack_into, "weights"_a, "dtype"_a, "packed"_a, nb::kw_only(), "stream"_a = 0,
      "Fills `packed`, a contiguous array of at least `LayerSpec.packed_size` bytes that is aligned to 16.\n"
      "If it and the weights are on one GPU, this only enqueues work, and both must outlive that.");
  module.def("pack_expert", &pack_expert, "expert"_a, "spec"_a, "index"_a, "packed"_a, nb::kw_only(),
             "stream"_a = 0,
             "Packs the expert with this index into its place in `packed`, the array of the whole layer.\n"
             "Otherwise it is as `pack`. An expert that is not as the spec says is refused.");
}

}  // namespace garfish::python
