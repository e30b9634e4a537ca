#include <cmath>
#include <numeric>
#include <set>

#include "checkpoint/companion_files.hpp"
#include "checkpoint/compressed_tensors_export.hpp"
#include "checkpoint/expert_tensors.hpp"
#include "checkpoint/joined_layers.hpp"
#include "checkpoint/model_folder.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/quantization_plan.hpp"
#include "core/parallel.hpp"
#include "devices/backends.hpp"
#include "files/atomic_output.hpp"
#include "garfish/model.hpp"
#include "transforms/quantize_floats.hpp"
#include "weights/view.hpp"

namespace garfish {
namespace detail {
namespace {

/// A layer that is to be quantized.
struct Task {
  const StoredTensor* source;
  compressed_tensors::ExportedLayer target;
  LayerReport* report;
  float shared_magnitude;
};

std::int64_t total_bytes(const std::vector<TensorHeader>& tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), std::int64_t{0}, std::plus(),
                               std::mem_fn(&TensorHeader::byte_count));
}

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
Weights quantize_on(Device device, ConstMatrix dense, const Task& task, QuantizeMethod method) {
  const Scheme& scheme = task.target.scheme;
  const Buffer memory = device.is_cuda() ? move_to(dense, device, nullptr) : Buffer();
  const Weights weights =
      task.shared_magnitude > 0 && method != QuantizeMethod::minmax
          ? quantize_floats(dense, scheme, method, GlobalScale::fitted, nullptr, task.shared_magnitude)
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

void run_task(const Task& task, const QuantizeModelOptions& options, SafetensorsWriter& writer) {
  const Tensor dense = task.source->map_floats();
  const Weights weights = concerning(concat("layer ", detail::quoted(task.target.name)), [&] {
    return quantize_on(options.device, dense.matrix, task, options.method);
  });
  task.target.write(weights, writer);
  task.report->bytes_after = total_bytes(task.target.tensors());
  task.report->relative_error = relative_error(dense.matrix, WeightsView(weights));
}

void write_tensors(const TensorMap& tensors, const QuantizeModelOptions& options, const File& file,
                   ModelReport& report) {
  std::vector<Task> tasks;
  std::vector<TensorHeader> headers;
  std::set<const StoredTensor*> replaced;
  const std::vector<float> magnitudes = shared_magnitudes(tensors, report.layers);
  for (std::size_t place = 0; place < report.layers.size(); ++place) {
    LayerReport& layer = report.layers[place];
    if (!layer.scheme) continue;
    const StoredTensor& source = tensors.at(layer.name + ".weight");
    tasks.push_back({&source,
                     {layer.name, *layer.scheme, layer.outputs, layer.inputs, source.float_dtype()},
                     &layer,
                     magnitudes[place]});
    std::ranges::copy(tasks.back().target.tensors(), std::back_inserter(headers));
    replaced.insert(&source);
  }
  for (const auto& [name, tensor] : tensors.entries()) {
    report.bytes_before += tensor.byte_count();
    if (!replaced.contains(&tensor)) headers.push_back(tensor);
  }
  report.bytes_after = total_bytes(headers);

  SafetensorsWriter writer(file, std::move(headers));
  for (std::size_t done = 0; done < tasks.size(); ++done) {
    if (options.progress) options.progress(tasks[done].target.name, done, tasks.size());
    run_task(tasks[done], options, writer);
  }
  for (const auto& [name, tensor] : tensors.entries()) {
    if (!replaced.contains(&tensor)) writer.copy(tensor);
  }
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
  const detail::TensorMap tensors = detail::read_model_tensors(model_folder);
  detail::check_supported_architecture(config);
  if (!detail::find_expert_modules(tensors).empty())
    detail::fail(ErrorCode::unsupported, "a mixture-of-experts model cannot be quantized");
  const detail::Architecture architecture(config);
  const detail::OtherFiles other_files =
      detail::list_other_files(model_folder, config, tensors, output_folder);
  ModelReport report{.layers = detail::plan_quantization(tensors, architecture, options),
                     .copied_files = other_files.companions,
                     .omitted_files = other_files.omitted};
  for (const LayerReport& layer : report.layers) {
    if (layer.scheme) detail::check_keeps_its_name(config, layer.name);
  }
  const std::string config_text = detail::compressed_tensors::config_text(config, report.layers);

  detail::AtomicFolder output(output_folder, options.if_exists, model_folder);
  output.add(detail::config_file_name, {model_folder / detail::config_file_name}).write(0, config_text);
  for (const std::string& name : report.copied_files) {
    const detail::File source = detail::File::open(model_folder / name);
    output.add(name, {source.path()}).copy(0, source, 0, source.size());
  }
  const detail::File& weights = output.add(detail::weights_file_name, tensors.files());
  output.check_replaceable();
  detail::write_tensors(tensors, options, weights, report);
  output.commit();
  return report;
}

}  // namespace garfish
