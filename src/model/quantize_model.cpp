#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/companion_files.hpp"
#include "checkpoint/compressed_tensors_export.hpp"
#include "checkpoint/exporter.hpp"
#include "checkpoint/joined_layers.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/quantization_plan.hpp"
#include "checkpoint/unstacking.hpp"
#include "core/parallel.hpp"
#include "devices/backends.hpp"
#include "files/atomic_output.hpp"
#include "garfish/model.hpp"
#include "transforms/quantize_floats.hpp"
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

/// From the host to the host, by way of `device`.
Weights quantize_on(Device device, ConstMatrix dense, const Scheme& scheme, QuantizeMethod method,
                    float shared_magnitude) {
  const Buffer memory = device.is_cuda() ? move_to(dense, device, nullptr) : Buffer();
  const Weights weights =
      shared_magnitude > 0 && method != QuantizeMethod::minmax
          ? quantize_floats(dense, scheme, method, GlobalScale::fitted, nullptr, shared_magnitude)
          : quantize(dense, scheme, method);
  return weights.to(Device::cpu());
}

/// For each layer that has a scale for its whole tensor, the largest magnitude in all the layers that a
/// server may join it with. A server keeps one such scale, and would misread the others' weights by it.
std::vector<float> shared_magnitudes(const TensorMap& tensors, const std::vector<LayerReport>& layers) {
  std::vector<float> magnitudes(layers.size());
  for (std::vector<std::size_t>& set : joinable_sets(layers)) {
    std::erase_if(
        set, [&](std::size_t place) { return !has_tensor_scale(layers[place].scheme.value_or(Scheme())); });
    if (set.size() < 2) continue;
    float largest = 0;
    for (const std::size_t place : set) {
      const float own =
          largest_magnitude(tensors.at(layers[place].name + ".weight").map_floats().matrix, nullptr);
      if (std::isfinite(own)) largest = std::max(largest, own);  // Quantizing that layer reports any other.
    }
    for (const std::size_t place : set) magnitudes[place] = largest;
  }
  return magnitudes;
}

void quantize_layers(const TensorMap& tensors, const QuantizeModelOptions& options, Exporter& exporter,
                     SafetensorsWriter& writer, std::vector<LayerReport>& layers) {
  const std::vector<float> magnitudes = shared_magnitudes(tensors, layers);
  const std::size_t total =
      std::ranges::count_if(layers, [](const LayerReport& layer) { return layer.scheme.has_value(); });
  std::size_t done = 0;
  for (std::size_t place = 0; place < layers.size(); ++place) {
    LayerReport& layer = layers[place];
    if (!layer.scheme) continue;
    if (options.progress) options.progress(layer.name, done++, total);
    const Tensor dense = tensors.at(layer.name + ".weight").map_floats();
    const Weights weights = concerning(concat("layer ", detail::quoted(layer.name)), [&] {
      return quantize_on(options.device, dense.matrix, *layer.scheme, options.method, magnitudes[place]);
    });
    layer.bytes_after = exporter.write(layer, weights, writer);
    layer.relative_error = relative_error(dense.matrix, WeightsView(weights));
  }
}

void write_tensors(const TensorMap& tensors, const QuantizeModelOptions& options, Exporter& exporter,
                   const File& file, ModelReport& report) {
  const std::vector<StoredTensor> kept = exporter.kept_tensors();
  std::vector<TensorHeader> headers = exporter.new_tensors();
  headers.insert(headers.end(), kept.begin(), kept.end());
  for (const auto& [name, tensor] : tensors.entries()) report.bytes_before += tensor.byte_count();
  report.bytes_after = total_bytes(headers);

  SafetensorsWriter writer(file, std::move(headers));
  quantize_layers(tensors, options, exporter, writer, report.layers);
  for (const StoredTensor& tensor : kept) writer.copy(tensor);
  writer.check_complete();
}

void check_request(const Path& model_folder, const Json& config, const Scheme& scheme) {
  compressed_tensors::check_exportable(scheme);
  if (const std::string producer = find_quantization(model_folder, config).producer; !producer.empty()) {
    fail(ErrorCode::unsupported, shown(model_folder), " is already quantized, with ",
         detail::quoted(producer));
  }
}

}  // namespace
}  // namespace detail

ModelReport quantize_model(const std::filesystem::path& model_folder,
                           const std::filesystem::path& output_folder, const QuantizeModelOptions& options) {
  const detail::Json config = detail::read_model_config(model_folder);
  detail::check_request(model_folder, config, options.scheme);
  const detail::StoredModel model(model_folder);
  detail::check_supported_architecture(config);
  const detail::TensorMap tensors = detail::with_experts_unstacked(model, model.expert_layers());
  const detail::Architecture architecture(config);
  const detail::OtherFiles other_files =
      detail::list_other_files(model_folder, config, tensors, output_folder);
  ModelReport report{.layers = detail::plan_quantization(tensors, architecture, options),
                     .copied_files = other_files.companions,
                     .omitted_files = other_files.omitted};
  for (const LayerReport& layer : report.layers) {
    if (layer.scheme) detail::check_keeps_its_name(config, layer.name);
  }
  std::unique_ptr<detail::Exporter> exporter = detail::mxfp4_exporter(model, report.layers);
  if (!exporter) exporter = detail::compressed_tensors_exporter(model, report.layers);
  const std::string config_text = exporter->config_text();

  detail::AtomicFolder output(output_folder, options.if_exists, model_folder);
  output.add(detail::config_file_name, {model_folder / detail::config_file_name}).write(0, config_text);
  for (const std::string& name : report.copied_files) {
    const detail::File source = detail::File::open(model_folder / name);
    output.add(name, {source.path()}).copy(0, source, 0, source.size());
  }
  const detail::File& weights = output.add(detail::weights_file_name, tensors.files());
  output.check_replaceable();
  detail::write_tensors(tensors, options, *exporter, weights, report);
  output.commit();
  return report;
}

}  // namespace garfish
