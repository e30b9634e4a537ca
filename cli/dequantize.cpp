#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "overflow.hpp"
#include "owned_matrix.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

constexpr const char* weight_suffix = ".weight";
constexpr const char* pre_scale_suffix = ".pre_quant_scale";

/// From the headers alone, so that no layer is read twice.
std::vector<TensorSpec> list_outputs(const Inspection& model, DType dtype) {
  std::vector<TensorSpec> outputs;
  for (const InspectedLayer& layer : model.layers) {
    outputs.push_back({layer.name + weight_suffix, dtype, {layer.outputs, layer.inputs}});
    if (layer.has_pre_scale) outputs.push_back({layer.name + pre_scale_suffix, dtype, {layer.inputs}});
  }
  return outputs;
}

}  // namespace

void execute(const DequantizeCommand& command, Device device) {
  announce(device);
  constexpr CheckpointOptions options{.weight_only = true};
  const Checkpoint checkpoint = CheckpointChoice{command.checkpoint, options}.open();
  const Inspection model = inspect(command.checkpoint, options);
  TensorFileWriter writer(command.output.path, list_outputs(model, command.dtype), command.output.if_exists(),
                          checkpoint.files());
  for (const InspectedLayer& layer : model.layers) {
    const Weights stored = checkpoint.weights(layer.name);
    const Weights local = stored.scheme.is_dense() ? stored : stored.to(device);
    const OwnedMatrix dense(command.dtype, local.outputs(), local.inputs(), local.device());
    dequantize(local, dense.view);
    const std::string subject = fmt::format("layer '{}'", layer.name);
    check_range(subject, stored.scheme.is_dense() ? stored.codes : ConstMatrix(), dense.view);
    writer.write(layer.name + weight_suffix, dense.view);
    if (!layer.has_pre_scale) continue;
    const OwnedMatrix pre_scale = OwnedMatrix::converted(stored.pre_scale, command.dtype);
    check_range(subject, stored.pre_scale, pre_scale.view);
    writer.write(layer.name + pre_scale_suffix, pre_scale.view);
  }
  writer.commit();
  say("Wrote {} and {} as {} to {}", counted(checkpoint.layers().size(), "quantized layer"),
      counted(checkpoint.dense_layers().size(), "dense layer"), name(command.dtype), command.output.path);
}

}  // namespace garfish::cli
