#include "garfish/checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"

namespace garfish::python {
namespace {

template <Tensor (TensorFile::*read)(std::string_view) const>
Array read_tensor(const Checkpoint& checkpoint, const std::string& name) {
  const Tensor tensor = (checkpoint.tensors().*read)(name);
  return {.data = tensor.matrix.data,
          .dtype = tensor.matrix.dtype,
          .device = Device::cpu(),
          .shape = tensor.shape,
          .strides = {},
          .owners = {tensor.owner}};
}

std::map<std::string, Shape> layer_shapes(const std::filesystem::path& path) {
  std::map<std::string, Shape> shapes;
  for (const InspectedLayer& layer : inspect(path, {.weight_only = true}).layers)
    shapes[layer.name] = {layer.outputs, layer.inputs};
  return shapes;
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint", "A Hugging Face model on disk, quantized or dense.")
      .def(
          "__init__",
          [](Checkpoint* self, const std::filesystem::path& path, bool weight_only, bool fast_w4a8) {
            new (self)
                Checkpoint(Checkpoint::open(path, {.weight_only = weight_only, .fast_w4a8 = fast_w4a8}));
          },
          "path"_a, nb::kw_only(), "weight_only"_a = false, "fast_w4a8"_a = false, WithoutGil(),
          nb::sig("def __init__(self, path: str | os.PathLike[str], *, weight_only: bool = False, "
                  "fast_w4a8: bool = False) -> None"),
          "Checks the config against every layer's tensors, and reads no weights. `weight_only` keeps\n"
          "activations in 16 bits, however the checkpoint asks for them to be rounded. `fast_w4a8` gives\n"
          "linear layers of w4a8 the less exact w4a8-fast.")
      .def_prop_ro("layers", &Checkpoint::layers, "The names of the quantized linear layers.")
      .def_prop_ro("dense_layers", &Checkpoint::dense_layers,
                   "Those of the linear layers that are stored dense.")
      .def(
          "weights",
          [](const Checkpoint& checkpoint, const std::string& layer) { return checkpoint.weights(layer); },
          "layer"_a, WithoutGil(), "A layer of either list, on the CPU. It may outlive this object.")
      .def_prop_ro(
          "expert_layers", &Checkpoint::expert_layers,
          "The names of the modules of experts, quantized or dense. Their matrices are in no other list.")
      .def(
          "experts",
          [](const Checkpoint& checkpoint, const std::string& layer) { return checkpoint.experts(layer); },
          "layer"_a, WithoutGil(),
          "One of them, with the formula of the model's type. Each expert is read when it is asked for.")
      .def_prop_ro("skipped_layers", &Checkpoint::skipped_layers,
                   "The layers and modules of experts that cannot be read, and need not be. Asking for one\n"
                   "raises the reason.")
      .def_prop_ro(
          "tensor_names", [](const Checkpoint& checkpoint) { return checkpoint.tensors().names(); },
          "The names of all tensors in the files.")
      .def_prop_ro("files", &Checkpoint::files,
                   "Those of its tensors, its configs and the index of its shards.")
      .def("tensor", &read_tensor<&TensorFile::read>, "name"_a, WithoutGil(),
           "A tensor of f32, f16 or bf16, mapped read-only.")
      .def("integer_tensor", &read_tensor<&TensorFile::read_integers>, "name"_a, WithoutGil(),
           "The same for one of int32, int64, int8 or uint8. Booleans come as uint8.");
  module.def("layer_shapes", &layer_shapes, "path"_a, WithoutGil(),
             nb::sig("def layer_shapes(path: str | os.PathLike[str]) -> dict[str, list[int]]"),
             "N and K of each layer, from the headers alone. The package does not export this.");
}

}  // namespace garfish::python
