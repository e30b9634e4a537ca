#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "checkpoint/companion_files.hpp"
#include "checkpoint/exporter.hpp"
#include "checkpoint/model_folder.hpp"
#include "core/matrix_checks.hpp"
#include "core/parallel.hpp"
#include "devices/backends.hpp"
#include "files/atomic_output.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/model.hpp"
#include "model/model_plan.hpp"
#include "weights/view.hpp"

namespace garfish {
namespace detail {
namespace {

double relative_error(const ConstMatrix& dense, const WeightsView& weights) {
  // Sums are kept by row, so that the result does not depend on the number of threads.
  std::vector<double> squared_errors(dense.rows);
  std::vector<double> squares(dense.rows);
  const std::int64_t group_size = dense.columns / weights.groups();
  parallel_for(dense.rows, 16, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) {
      double row_errors = 0;
      double row_squares = 0;
      for (std::int64_t group = 0; group < weights.groups(); ++group) {
        const double scale = double{weights.scale(channel, group)} * weights.channel_scale_of(channel);
        const int zero = weights.zero_point(channel, group);
        for (std::int64_t input = group * group_size; input < (group + 1) * group_size; ++input) {
          const double value = load_float(dense, channel, input);
          const double error = weights.level(channel, input, zero) * scale - value;
          row_errors += error * error;
          row_squares += value * value;
        }
      }
      squared_errors[channel] = row_errors;
      squares[channel] = row_squares;
    }
  });
  const double errors = std::accumulate(squared_errors.begin(), squared_errors.end(), 0.0);
  return errors == 0 ? 0 : std::sqrt(errors / std::accumulate(squares.begin(), squares.end(), 0.0));
}

bool has_rows_of_whole_bytes(const ConstMatrix& matrix) {
  return (matrix.columns == 1 || matrix.column_stride == 1) &&
         (matrix.rows == 1 || matrix.row_stride * bit_width(matrix.dtype) % 8 == 0);
}

/// Exporters copy rows of bytes, and their formats have no place for the optional parts.
void check_storable(const Weights& weights, const LayerReport& layer) {
  const WeightsView view(weights);
  const Scheme scheme = layer.scheme.value_or(Scheme());
  require(weights.scheme == scheme, "its weights are ", weights.scheme.description(), " but the plan has ",
          scheme.description());
  require(weights.outputs() == layer.outputs && weights.inputs() == layer.inputs, "its weights are ",
          weights.outputs(), " x ", weights.inputs(), " but must be ", layer.outputs, " x ", layer.inputs);
  if (weights.pre_scale.data != nullptr || weights.input_order.data != nullptr || weights.gate)
    fail(ErrorCode::unsupported, "a checkpoint cannot hold a pre-scale, an input order or a gate");
  require(weights.codes.dtype == scheme.dtype() && has_rows_of_whole_bytes(weights.codes) &&
              has_rows_of_whole_bytes(weights.scales),
          "its codes and scales must be row-major, and integer codes unsigned");
  const float global_scale = scheme.weight_type == WeightType::nvfp4 ? view.channel_scale_of(0) : 1;
  for (std::int64_t channel = 0; channel < layer.outputs; ++channel) {
    if (view.channel_scale_of(channel) != global_scale || !std::isnormal(global_scale))
      fail(ErrorCode::unsupported, "a checkpoint cannot hold a channel scale, but for NVFP4's global scale");
  }
  require(std::isnormal(view.input_scale), "its input_scale has not been set; take it from calibration data");
  check_group_values(view);
}

/// The tensor's bytes if it had these values.
Buffer rounded_for(const StoredTensor& tensor, ConstMatrix values) {
  const std::string role = concat("the replacement of ", detail::quoted(tensor.name));
  const Buffer bytes(tensor.byte_count(), Device::cpu());
  const Matrix rounded(bytes.data(), tensor.float_dtype(), tensor.shape.empty() ? Shape{1} : tensor.shape);
  check_matrix(role, values, rounded.rows, rounded.columns, values.device);
  check_float(role, values);
  const Buffer on_host = values.device.is_cuda() ? move_to(values, Device::cpu(), nullptr) : Buffer();
  for (std::int64_t row = 0; row < rounded.rows; ++row) {
    for (std::int64_t column = 0; column < rounded.columns; ++column) {
      store_float(rounded, row, column, load_float(values, row, column));
      require(std::isfinite(load_float(rounded, row, column)), role, " is not finite in ",
              name(rounded.dtype));
    }
  }
  return bytes;
}

std::unique_ptr<Exporter> exporter_for(const PlannedModel& model) {
  std::unique_ptr<Exporter> exporter = mxfp4_exporter(model.stored, model.layers);
  return exporter ? std::move(exporter) : compressed_tensors_exporter(model.stored, model.layers);
}

ModelReport planned_report(const PlannedModel& model, const Path& output_folder) {
  const OtherFiles files =
      list_other_files(model.stored.folder(), model.stored.config(), model.tensors, output_folder);
  ModelReport report{
      .layers = model.layers, .copied_files = files.companions, .omitted_files = files.omitted};
  for (const auto& [name, tensor] : model.tensors.entries()) report.bytes_before += tensor.byte_count();
  return report;
}

}  // namespace

/// A checkpoint that is being written. The plan must outlive it.
class ModelOutput {
 public:
  ModelOutput(const PlannedModel& model, const Path& output_folder)
      : model_(&model),
        report_(planned_report(model, output_folder)),
        exporter_(exporter_for(model)),
        folder_(output_folder, model.options.if_exists, model.stored.folder()),
        writer_(start_files()) {
    for (std::size_t place = 0; place < model.layers.size(); ++place) {
      if (model.layers[place].scheme) unwritten_.insert(place);
    }
  }

  void write(std::size_t place, const Weights& given, std::string_view note, std::optional<double> error) {
    LayerReport& layer = report_.layers[place];
    concerning(concat("layer ", detail::quoted(layer.name)), [&] {
      require(unwritten_.contains(place), "it has been written already");
      const Weights weights = given.to(Device::cpu());
      check_storable(weights, layer);
      const WeightsView view(weights);
      check_global_scale(place, view.channel_scale_of(0));
      if (weights.bias.data != nullptr) replace(layer.name + ".bias", weights.bias);
      layer.relative_error = error ? *error : relative_error(model_->dense(place).matrix, view);
      layer.bytes_after = exporter_->write(layer, weights, writer_);
      global_scales_[layer.name] = view.channel_scale_of(0);
    });
    layer.note += concat(layer.note.empty() || note.empty() ? "" : "; ", note);
    unwritten_.erase(place);
  }

  void replace(std::string_view name, const ConstMatrix& values) {
    const auto tensor = kept_.find(name);
    require(tensor != kept_.end(), "no tensor ", detail::quoted(name), " is copied to the output");
    const Buffer bytes = rounded_for(tensor->second, values);
    writer_.write(name, std::span(bytes.data(), bytes.size()));
    replaced_.insert(tensor->first);
  }

  ModelReport commit() {
    const std::vector<std::size_t> rest(unwritten_.begin(), unwritten_.end());
    for (const std::size_t place : rest) check_needs_no_data(model_->layers[place]);
    for (std::size_t done = 0; done < rest.size(); ++done) {
      if (model_->options.progress)
        model_->options.progress(model_->layers[rest[done]].name, done, rest.size());
      write(rest[done], model_->quantize(rest[done]), "", std::nullopt);
    }
    for (const auto& [name, tensor] : kept_) {
      if (!replaced_.contains(name)) writer_.copy(tensor);
    }
    writer_.check_complete();
    folder_.commit();
    return report_;
  }

 private:
  /// Writes all files but the tensors', which it lays out.
  SafetensorsWriter start_files() {
    const Path& source = model_->stored.folder();
    folder_.add(config_file_name, {source / config_file_name}).write(0, exporter_->config_text());
    for (const std::string& name : report_.copied_files) {
      const File companion = File::open(source / name);
      folder_.add(name, {companion.path()}).copy(0, companion, 0, companion.size());
    }
    const File& file = folder_.add(weights_file_name, model_->tensors.files());
    folder_.check_replaceable();

    std::vector<TensorHeader> headers = exporter_->new_tensors();
    for (const StoredTensor& tensor : exporter_->kept_tensors()) {
      headers.push_back(tensor);
      kept_.emplace(tensor.name, tensor);
    }
    report_.bytes_after = total_bytes(headers);
    return {file, std::move(headers)};
  }

  /// A server keeps one global scale for the layers that it joins, and would misread the others' weights.
  void check_global_scale(std::size_t place, float scale) const {
    for (const std::string& other : model_->sharing_with(place)) {
      const auto written = global_scales_.find(other);
      require(written == global_scales_.end() || written->second == scale, "its global scale is not that of ",
              detail::quoted(other), ", which servers join with it");
    }
  }

  static void check_needs_no_data(const LayerReport& layer) {
    const InputRounding rounding = layer.scheme.value_or(Scheme()).input_rounding;
    if (!uses_input_scale(rounding)) return;
    fail(ErrorCode::unsupported, "the activations of ", detail::quoted(layer.name),
         " need a static scale; find it by calibration (--calibrate), or use ",
         rounding == InputRounding::nvfp4 ? "nvfp4a16" : "scales per token");
  }

  const PlannedModel* model_;
  ModelReport report_;
  std::unique_ptr<Exporter> exporter_;
  TensorMap::Entries kept_;
  std::set<std::string> replaced_;
  std::set<std::size_t> unwritten_;
  std::map<std::string, float> global_scales_;  ///< Of the written layers; 1 unless they are NVFP4.
  AtomicFolder folder_;
  SafetensorsWriter writer_;  ///< Last, since `start_files` uses the others.
};

namespace {

/// A plan may have such layers, for a model that is quantized as it is loaded.
void check_writable(const PlannedModel& model) {
  for (const LayerReport& layer : model.layers) {
    if (layer.scheme && layer.scheme->weight_type == WeightType::int4_fast) {
      fail(ErrorCode::unsupported,
           "a checkpoint cannot record w4a8-fast; write w4a8, which has the same weights, and open it with "
           "fast_w4a8 (--fast-w4a8)");
    }
  }
}

ModelOutput& unfinished(const std::unique_ptr<ModelOutput>& output) {
  require(output != nullptr, "the writer has been committed already");
  return *output;
}

}  // namespace
}  // namespace detail

ModelWriter::ModelWriter(const std::filesystem::path& model_folder,
                         const std::filesystem::path& output_folder, const QuantizeModelOptions& options)
    : plan_(model_folder, options) {
  detail::check_writable(*plan_.model_);
  output_ = std::make_unique<detail::ModelOutput>(*plan_.model_, output_folder);
}

ModelWriter::~ModelWriter() = default;

void ModelWriter::write(std::string_view layer, const Weights& weights, std::string_view note,
                        std::optional<double> relative_error) {
  detail::unfinished(output_).write(plan_.model_->place_of(layer), weights, note, relative_error);
}

void ModelWriter::replace(std::string_view tensor, const ConstMatrix& values) {
  detail::unfinished(output_).replace(tensor, values);
}

ModelReport ModelWriter::commit() {
  const std::unique_ptr<detail::ModelOutput> output = std::move(output_);
  return detail::unfinished(output).commit();
}

ModelReport quantize_model(const std::filesystem::path& model_folder,
                           const std::filesystem::path& output_folder, const QuantizeModelOptions& options) {
  return ModelWriter(model_folder, output_folder, options).commit();
}

}  // namespace garfish
