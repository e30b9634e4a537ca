#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/shard.hpp"
#include "overflow.hpp"
#include "owned_matrix.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

constexpr const char* weight_suffix = ".weight";
constexpr const char* pre_scale_suffix = ".pre_quant_scale";

/// One for each of `InspectedLayer::projections`.
std::vector<Weights> matrices_of(Expert expert) {
  if (!expert.up.gate) return {expert.up, expert.down};
  expert.up.gate.reset();
  return {shard(expert.up, Axis::outputs, 0, 2), shard(expert.up, Axis::outputs, 1, 2), expert.down};
}

std::string matrix_name(const InspectedLayer& module, std::int32_t expert, std::size_t projection) {
  return fmt::format("{}.{}.{}", module.name, expert, module.projections[projection]);
}

/// From the headers, and from the first of each module's experts, which are all alike.
std::vector<TensorSpec> list_outputs(const Inspection& model, const Checkpoint& checkpoint, DType dtype) {
  std::vector<TensorSpec> outputs;
  const auto add = [&](const std::string& name, std::int64_t rows, std::int64_t columns, bool has_pre_scale) {
    outputs.push_back({name + weight_suffix, dtype, {rows, columns}});
    if (has_pre_scale) outputs.push_back({name + pre_scale_suffix, dtype, {columns}});
  };
  for (const InspectedLayer& layer : model.layers) {
    if (!layer.mixture) {
      add(layer.name, layer.outputs, layer.inputs, layer.has_pre_scale);
      continue;
    }
    const ExpertWeights experts = checkpoint.experts(layer.name);
    const std::vector<Weights> matrices = matrices_of(experts.expert(0));
    for (std::int32_t expert = 0; expert < experts.mixture.experts; ++expert) {
      for (std::size_t place = 0; place < matrices.size(); ++place) {
        const Weights& matrix = matrices[place];
        add(matrix_name(layer, expert, place), matrix.outputs(), matrix.inputs(),
            matrix.pre_scale.data != nullptr);
      }
    }
  }
  return outputs;
}

void write_layer(const std::string& name, const Weights& stored, DType dtype, Device device,
                 TensorFileWriter& writer) {
  const Weights local = stored.scheme.is_dense() ? stored : stored.to(device);
  const OwnedMatrix dense(dtype, local.outputs(), local.inputs(), local.device());
  dequantize(local, dense.view);
  const std::string subject = fmt::format("layer '{}'", name);
  check_range(subject, stored.scheme.is_dense() ? stored.codes : ConstMatrix(), dense.view);
  writer.write(name + weight_suffix, dense.view);
  if (stored.pre_scale.data == nullptr) return;
  const OwnedMatrix pre_scale = OwnedMatrix::converted(stored.pre_scale, dtype);
  check_range(subject, stored.pre_scale, pre_scale.view);
  writer.write(name + pre_scale_suffix, pre_scale.view);
}

void write_experts(const InspectedLayer& module, const ExpertWeights& stored, DType dtype, Device device,
                   TensorFileWriter& writer) {
  for (std::int32_t expert = 0; expert < stored.mixture.experts; ++expert) {
    const std::vector<Weights> matrices = matrices_of(stored.expert(expert));
    for (std::size_t place = 0; place < matrices.size(); ++place)
      write_layer(matrix_name(module, expert, place), matrices[place], dtype, device, writer);
  }
}

}  // namespace

void execute(const DequantizeCommand& command, Device device) {
  announce(device);
  constexpr CheckpointOptions options{.weight_only = true};
  const Checkpoint checkpoint = CheckpointChoice{command.checkpoint, options}.open();
  mention_skipped(checkpoint.skipped_layers());
  const Inspection model = inspect(command.checkpoint, options);
  TensorFileWriter writer(command.output.path, list_outputs(model, checkpoint, command.dtype),
                          command.output.if_exists(), checkpoint.files());
  for (const InspectedLayer& layer : model.layers) {
    if (layer.mixture) {
      write_experts(layer, checkpoint.experts(layer.name), command.dtype, device, writer);
    } else {
      write_layer(layer.name, checkpoint.weights(layer.name), command.dtype, device, writer);
    }
  }
  writer.commit();
  say("Wrote {} as {} to {}",
      count_layers(checkpoint.layers().size(), checkpoint.dense_layers().size(),
                   checkpoint.expert_layers().size()),
      name(command.dtype), command.output.path);
}

}  // namespace garfish::cli
