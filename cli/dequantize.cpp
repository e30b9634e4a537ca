#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "owned_matrix.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

constexpr const char* weight_suffix = ".weight";
constexpr const char* pre_scale_suffix = ".pre_quant_scale";

std::vector<TensorSpec> list_outputs(const Checkpoint& checkpoint, DType dtype) {
  std::vector<TensorSpec> outputs;
  for (const std::string& layer : checkpoint.layers()) {
    const Weights weights = checkpoint.weights(layer);
    outputs.push_back({layer + weight_suffix, dtype, {weights.outputs(), weights.inputs()}});
    if (weights.pre_scale.data != nullptr)
      outputs.push_back({layer + pre_scale_suffix, dtype, {weights.inputs()}});
  }
  for (const std::string& layer : checkpoint.dense_layers()) {
    outputs.push_back({layer + weight_suffix, dtype, checkpoint.tensors().read(layer + weight_suffix).shape});
  }
  return outputs;
}

}  // namespace

void execute(const DequantizeCommand& command, Device device) {
  announce(device);
  const Checkpoint checkpoint = Checkpoint::open(command.checkpoint);
  TensorFileWriter writer(command.output.path, list_outputs(checkpoint, command.dtype),
                          command.output.if_exists());
  const auto write_converted = [&](const std::string& name, const ConstMatrix& values) {
    writer.write(name, OwnedMatrix::converted(values, command.dtype).view);
  };
  for (const std::string& layer : checkpoint.layers()) {
    const Weights stored = checkpoint.weights(layer);
    const Weights local = stored.to(device);
    const OwnedMatrix dense(command.dtype, local.outputs(), local.inputs(), device);
    dequantize(local, dense.view);
    writer.write(layer + weight_suffix, dense.view);
    if (stored.pre_scale.data != nullptr) write_converted(layer + pre_scale_suffix, stored.pre_scale);
  }
  for (const std::string& layer : checkpoint.dense_layers()) {
    write_converted(layer + weight_suffix, checkpoint.tensors().read(layer + weight_suffix).matrix);
  }
  writer.commit();
  say("Wrote {} and {} as {} to {}", counted(checkpoint.layers().size(), "quantized layer"),
      counted(checkpoint.dense_layers().size(), "dense layer"), name(command.dtype), command.output.path);
}

}  // namespace garfish::cli
