#include "garfish/weights.hpp"

#include <nanobind/stl/vector.h>

#include <array>
#include <bit>

#include "arrays.hpp"
#include "garfish/names.hpp"
#include "garfish/quantize.hpp"
#include "garfish/shard.hpp"

namespace garfish::python {
namespace {

/// Views an array for as long as `weights` or a copy lives.
ConstMatrix borrow_part(Weights& weights, const char* argument, const OptionalArray& object, std::size_t rank,
                        Stream stream = nullptr) {
  if (!object || object->is_none()) return {};
  const auto array = std::make_shared<Borrowed>(argument, *object, Access::read, stream);
  array->check_rank(rank);
  if (array->matrix().data == nullptr) refuse(std::string(argument) + " is empty");
  weights.owners.push_back(array);
  return array->matrix();
}

ConstMatrix codes_from_bytes(const ConstMatrix& codes, const Scheme& scheme) {
  if (codes.dtype == DType::int8 && scheme.weight_bits() == 4) return viewed_as(codes, DType::int4, "codes");
  if (codes.dtype == DType::uint8 && !scheme.is_dense()) return viewed_as(codes, scheme.dtype(), "codes");
  return codes;
}

ConstMatrix scales_from_bytes(ConstMatrix scales, const Scheme& scheme) {
  if (scales.dtype == DType::uint8) scales.dtype = scheme.scale_dtype(DType::uint8);
  return scales;
}

ConstMatrix as_bytes(ConstMatrix part) {
  if (bit_width(part.dtype) == 4) {
    if (part.column_stride != 1 || part.row_stride % 2 != 0) {
      throw Error(ErrorCode::unsupported,
                  "these codes are not stored in rows of whole bytes; those of Linear(...).weights() are");
    }
    part.columns = (part.columns + 1) / 2;
    part.row_stride /= 2;
  }
  if (bit_width(part.dtype) <= 8) {
    part.dtype = part.dtype == DType::int4 || part.dtype == DType::int8 ? DType::int8 : DType::uint8;
  }
  return part;
}

template <ConstMatrix Weights::* part, std::size_t rank>
std::optional<Array> export_part(const Weights& weights) {
  if ((weights.*part).data == nullptr) return std::nullopt;
  const ConstMatrix matrix = as_bytes(weights.*part);
  return Array{
      .data = matrix.data,
      .dtype = matrix.dtype,
      .device = matrix.device,
      .shape = rank == 1 ? Shape{matrix.columns} : Shape{matrix.rows, matrix.columns},
      .strides = rank == 1 ? Shape{matrix.column_stride} : Shape{matrix.row_stride, matrix.column_stride},
      .owners = weights.owners};
}

void construct(Weights* self, const SchemeLike& scheme, const ArrayLike& codes, const OptionalArray& scales,
               const OptionalArray& zeros, const OptionalArray& pre_scale, const OptionalArray& bias,
               const OptionalArray& channel_scale, const OptionalArray& input_order, float input_scale,
               const std::optional<Gate>& gate, std::optional<std::int64_t> inputs,
               std::optional<std::uintptr_t> stream_handle) {
  auto* const stream = std::bit_cast<Stream>(stream_handle.value_or(0));
  Weights weights;
  weights.scheme = scheme_of(scheme);
  weights.codes = codes_from_bytes(borrow_part(weights, "codes", codes, 2, stream), weights.scheme);
  weights.scales = scales_from_bytes(borrow_part(weights, "scales", scales, 2, stream), weights.scheme);
  weights.zeros = borrow_part(weights, "zeros", zeros, 2, stream);
  weights.pre_scale = borrow_part(weights, "pre_scale", pre_scale, 1, stream);
  weights.bias = borrow_part(weights, "bias", bias, 1, stream);
  weights.channel_scale = borrow_part(weights, "channel_scale", channel_scale, 1, stream);
  weights.input_order = borrow_part(weights, "input_order", input_order, 1, stream);
  weights.input_scale = input_scale;
  weights.gate = gate;
  if (inputs && *inputs != weights.inputs()) {
    if (weights.scheme.weight_bits() != 4 || *inputs != weights.inputs() - 1) {
      refuse("inputs is " + std::to_string(*inputs) + " but codes holds " + std::to_string(weights.inputs()) +
             " a row");
    }
    weights.codes.columns = *inputs;
  }
  const nb::gil_scoped_release unlocked;
  if (!stream_handle) synchronize(weights.device());
  new (self) Weights(weights.to(weights.device()));  // Which checks them.
}

Weights quantize_array(const ArrayLike& dense, const SchemeLike& scheme, const std::string& method,
                       const OptionalArray& bias, std::optional<float> input_scale) {
  const auto chosen = static_cast<QuantizeMethod>(choose("method", method, quantize_method_names));
  const Borrowed values("dense", dense);
  values.check_rank(2);
  Weights given;
  given.bias = borrow_part(given, "bias", bias, 1);

  const nb::gil_scoped_release unlocked;
  Weights weights = quantize(values.matrix(), scheme_of(scheme), chosen);
  weights.bias = given.bias;
  weights.input_scale = input_scale.value_or(weights.input_scale);
  weights.owners.insert(weights.owners.end(), given.owners.begin(), given.owners.end());
  return weights.to(weights.device());  // Which checks those two.
}

Array dequantize_to_array(const Weights& weights, const std::string& dtype) {
  const DType type = float_dtype(dtype);
  const nb::gil_scoped_release unlocked;
  Array dense = Array::allocate(type, {weights.outputs(), weights.inputs()}, weights.device());
  dequantize(weights, dense.matrix());
  synchronize(weights.device());
  return dense;
}

Weights with_gate(Weights weights, const std::optional<Gate>& gate) {
  weights.gate = gate;
  return weights.to(weights.device());  // Which checks it.
}

Axis axis_of(const std::string& name) {
  static constexpr auto axes = std::to_array<std::string_view>({"outputs", "inputs"});
  return static_cast<Axis>(choose("axis", name, axes));
}

Weights slice_weights(const Weights& weights, const std::string& axis, std::int64_t begin, std::int64_t end) {
  const Axis along = axis_of(axis);
  const nb::gil_scoped_release unlocked;
  return slice(weights, along, begin, end);
}

Weights shard_weights(const Weights& weights, const std::string& axis, int rank, int ranks) {
  const Axis along = axis_of(axis);
  const nb::gil_scoped_release unlocked;
  return shard(weights, along, rank, ranks);
}

std::string represent(const Weights& weights) {
  return "<garfish.Weights of " + std::string(nb::repr(nb::cast(weights.scheme)).c_str()) + ", " +
         describe(Shape{weights.outputs(), weights.inputs()}, weights.codes.dtype, weights.device()) + ">";
}

}  // namespace

void bind_weights(nb::module_& module) {
  nb::class_<Weights>(
      module, "Weights",
      "One layer with N outputs, K inputs and G groups a row, as views of arrays on one device.")
      .def("__init__", &construct, "scheme"_a, "codes"_a, nb::kw_only(), "scales"_a = nb::none(),
           "zeros"_a = nb::none(), "pre_scale"_a = nb::none(), "bias"_a = nb::none(),
           "channel_scale"_a = nb::none(), "input_order"_a = nb::none(), "input_scale"_a = 1.0F,
           "gate"_a = nb::none(), "inputs"_a = nb::none(), "stream"_a = nb::none(),
           "Views the arrays, which have the forms of the attributes of the same names, and keeps them\n"
           "alive. Only 4-bit codes with an odd K need `inputs`. This waits for the arrays, unless a "
           "`stream`\n"
           "is given: until that stream has finished them, the weights only serve `pack` on it.")
      .def_prop_ro(
          "scheme", [](const Weights& weights) { return weights.scheme; }, "What the parts mean.")
      .def_prop_ro("outputs", &Weights::outputs, "N.")
      .def_prop_ro("inputs", &Weights::inputs, "K.")
      .def_prop_ro(
          "device", [](const Weights& weights) { return weights.device().name(); }, "cpu or cuda:INDEX.")
      .def_prop_ro(
          "codes",
          [](const Weights& weights) { return export_part<&Weights::codes, 2>(weights).value_or(Array{}); },
          "[N,K] of dense weights or of bytes, which are int8 for signed integers and otherwise uint8.\n"
          "Two 4-bit codes share a byte, the first in its low half.")
      .def_prop_ro(
          "scales", &export_part<&Weights::scales, 2>,
          "[N,G], with fewer rows if outputs share them: floats, or the bytes of NVFP4's and MXFP4's.")
      .def_prop_ro("zeros", &export_part<&Weights::zeros, 2>,
                   "[N,G]: zero points of the type of `codes`, or offsets of the type of `scales`.")
      .def_prop_ro("pre_scale", &export_part<&Weights::pre_scale, 1>,
                   "[K] of floats that multiply the input.")
      .def_prop_ro("bias", &export_part<&Weights::bias, 1>, "[N] of floats.")
      .def_prop_ro("channel_scale", &export_part<&Weights::channel_scale, 1>,
                   "[N] of floats that multiply each output's weights.")
      .def_prop_ro("input_order", &export_part<&Weights::input_order, 1>,
                   "The inputs, as int32, in the order in which they form groups; -1 pads.")
      .def_ro("input_scale", &Weights::input_scale, "The scale of static FP8 and of NVFP4 activations.")
      .def_prop_ro(
          "gate", [](const Weights& weights) { return weights.gate; },
          "That of a gated layer, whose outputs are the gate's and then the up projection's.")
      .def("with_gate", &with_gate, "gate"_a.none(), "The same views with this gate, or with none.")
      .def(
          "to",
          [](const Weights& weights, const std::string& device) { return weights.to(Device::parse(device)); },
          "device"_a, WithoutGil(), "The same views if they are on `device` already, and otherwise a copy.")
      .def("dequantize", &dequantize_to_array, "dtype"_a = "f32",
           "The [N,K] values, each rounded once, with the channel scale but without the pre-scale.")
      .def("slice", &slice_weights, "axis"_a, "begin"_a, "end"_a,
           "The part with these \"outputs\" or \"inputs\", which views what it can. Parts along the inputs "
           "take\n"
           "their columns of x, their results add up, and only the one that begins at 0 has the bias.")
      .def("shard", &shard_weights, "axis"_a, "rank"_a, "ranks"_a, "The `slice` that is a rank's even share.")
      .def("__repr__", &represent);

  module.def(
      "quantize", &quantize_array, "dense"_a, "scheme"_a = "w4a16", nb::kw_only(), "method"_a = "search",
      "bias"_a = nb::none(), "input_scale"_a = nb::none(),
      "Quantizes an [N,K] array of f32, f16 or bf16 on its own device. Every device gives the same bytes.\n"
      "`method` is search, absmax or minmax. The result views `bias`. Static FP8 and NVFP4 activations\n"
      "need an `input_scale` from your own calibration.");
  module.def(
      "model_scheme",
      [](const std::string& name, const std::string& method) {
        return model_scheme(name,
                            static_cast<QuantizeMethod>(choose("method", method, quantize_method_names)));
      },
      "name"_a, "method"_a, "What the name means to `garfish quantize`. The package does not export this.");
  module.def(
      "fuse", [](const std::vector<Weights>& layers) { return fuse(layers); }, "layers"_a, WithoutGil(),
      "Layers that take the same x as one, with their outputs side by side. No weight changes its value:\n"
      "layers that differ in scheme, input order, pre-scale or input scale are refused.");
  module.def(
      "can_fuse", [](const std::vector<Weights>& layers) { return can_fuse(layers); }, "layers"_a,
      WithoutGil(), "Whether `fuse` takes these layers.");
  module.def(
      "gated",
      [](const Weights& gate, const Weights& up, const Gate& formula) { return gated(gate, up, formula); },
      "gate"_a, "up"_a, "formula"_a.sig("Gate()") = Gate(), WithoutGil(),
      "An MLP's gate and up projections as one gated layer, by default with SwiGLU.");
}

}  // namespace garfish::python
