#include "garfish/model.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays.hpp"
#include "garfish/names.hpp"
#include "interpreter.hpp"

namespace garfish::python {
namespace {

using Path = std::filesystem::path;
using Progress = nb::typed<nb::callable, nb::any(std::string, std::size_t, std::size_t)>;

/// Also lets Ctrl-C end the work between two layers.
auto reporting_to(const std::optional<Progress>& progress) {
  const std::optional<SharedCallable> callable(progress);
  return [callable](std::string_view layer, std::size_t done, std::size_t total) {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (callable) (*callable)(nb::make_tuple(layer, done, total));
  };
}

void construct_options(QuantizeModelOptions* self, const SchemeLike& scheme, const std::string& method,
                       const std::vector<std::string>& include, const std::vector<std::string>& skip,
                       const std::string& device, bool force, const std::optional<Progress>& progress,
                       const std::optional<std::map<std::string, Scheme>>& layer_schemes) {
  const auto chosen = static_cast<QuantizeMethod>(choose("method", method, quantize_method_names));
  const auto* name = std::get_if<std::string>(&scheme);
  new (self) QuantizeModelOptions{.scheme = name != nullptr ? model_scheme(*name, chosen) : scheme_of(scheme),
                                  .method = chosen,
                                  .include = include,
                                  .skip = skip,
                                  .device = Device::parse(device),
                                  .if_exists = force ? IfExists::replace : IfExists::fail,
                                  .progress = reporting_to(progress),
                                  .layer_schemes = layer_schemes.value_or(std::map<std::string, Scheme>()),
                                  .symmetric_experts = name != nullptr && chosen == QuantizeMethod::search};
}

void bind_reports(nb::module_& module) {
  nb::class_<LayerReport>(module, "LayerReport", "What becomes of a matrix, or of a larger tensor.")
      .def_ro("name", &LayerReport::name, "The tensor's, without .weight, or one like P.3.gate_proj.")
      .def_ro("tensor", &LayerReport::tensor, "That of its dense weights; the embedding's for a tied head.")
      .def_ro("is_transposed", &LayerReport::is_transposed, "Whether that is [K,N], as a Conv1D's is.")
      .def_ro("outputs", &LayerReport::outputs)
      .def_ro("inputs", &LayerReport::inputs)
      .def_prop_ro(
          "scheme", [](const LayerReport& layer) { return layer.scheme; }, "None if it stays dense.")
      .def_ro("note", &LayerReport::note,
              "Why it stays dense or gets another scheme, or its writer's remark.")
      .def_ro("bytes_before", &LayerReport::bytes_before)
      .def_ro("bytes_after", &LayerReport::bytes_after)
      .def_ro("relative_error", &LayerReport::relative_error,
              "The Frobenius norm of the change in the weights over that of the weights.");
  nb::class_<ModelReport>(module, "ModelReport", "What became of a model.")
      .def_ro("layers", &ModelReport::layers)
      .def_ro("bytes_before", &ModelReport::bytes_before)
      .def_ro("bytes_after", &ModelReport::bytes_after)
      .def_ro("copied_files", &ModelReport::copied_files)
      .def_ro("omitted_files", &ModelReport::omitted_files);
}

}  // namespace

void bind_model(nb::module_& module) {
  bind_reports(module);
  nb::class_<QuantizeModelOptions>(module, "QuantizeModelOptions", "The package does not export this.")
      .def("__init__", &construct_options, "scheme"_a = "w4a16", nb::kw_only(), "method"_a = "search",
           "include"_a = nb::tuple(), "skip"_a = nb::tuple(), "device"_a = "cpu", "force"_a = false,
           "progress"_a = nb::none(), "layer_schemes"_a = nb::none(),
           "Those of `garfish quantize`. `progress` gets a layer's name, the layers done and their total.\n"
           "With `layer_schemes`, exactly those layers are quantized, with those schemes.");

  nb::class_<ModelPlan>(module, "ModelPlan",
                        "What quantizing a model would do with each layer. The package does not export this.")
      .def(nb::init<const Path&, const QuantizeModelOptions&>(), "model_folder"_a, "options"_a, WithoutGil(),
           nb::sig("def __init__(self, model_folder: str | os.PathLike[str], options: QuantizeModelOptions) "
                   "-> None"))
      .def_prop_ro("layers", &ModelPlan::layers)
      .def_prop_ro("shared_scales", &ModelPlan::shared_scales,
                   "Sets of layers that servers join, and that so need the same tensor-wide scales.")
      .def("quantize", &ModelPlan::quantize, "layer"_a, WithoutGil(),
           "The layer as the command quantizes it, on the CPU and without its bias.");

  // `write` and `replace` keep the GIL, so that threads take turns.
  nb::class_<ModelWriter>(module, "ModelWriter",
                          "Writes a checkpoint a layer at a time. The package does not export this.")
      .def(nb::init<const Path&, const Path&, const QuantizeModelOptions&>(), "model_folder"_a,
           "output_folder"_a, "options"_a, WithoutGil(),
           nb::sig("def __init__(self, model_folder: str | os.PathLike[str], output_folder: str | "
                   "os.PathLike[str], options: QuantizeModelOptions) -> None"))
      .def_prop_ro("plan", &ModelWriter::plan)
      .def("write", &ModelWriter::write, "layer"_a, "weights"_a, "note"_a = "", nb::kw_only(),
           "relative_error"_a = nb::none(),
           "Stores a layer that has the plan's scheme, and is laid out as `quantize` leaves it.")
      .def(
          "replace",
          [](ModelWriter& writer, std::string_view tensor, const ArrayLike& values) {
            writer.replace(tensor, Borrowed("values", values).matrix());
          },
          "tensor"_a, "values"_a, "Gives new values to a tensor that is copied, rounded to its type.")
      .def("commit", &ModelWriter::commit, WithoutGil(),
           "Quantizes the other layers without data, and puts the output in place.");
}

}  // namespace garfish::python
