#include <fmt/ranges.h>

#include "apply.hpp"
#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "overflow.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

constexpr std::string_view input_suffix = ".x";

/// One layer to apply.
struct Call {
  std::string layer;
  TensorSpec y;
};

Call plan_call(const Checkpoint& checkpoint, const std::string& name, const Tensor& x,
               std::optional<DType> dtype) {
  const std::string layer = name.substr(0, name.size() - input_suffix.size());
  const Weights weights = checkpoint.weights(layer);
  if (x.shape.empty() || x.shape.back() != weights.inputs()) {
    throw std::runtime_error(fmt::format("tensor '{}' has the shape [{}], but its layer has {} inputs", name,
                                         fmt::join(x.shape, ", "), weights.inputs()));
  }
  TensorSpec y{layer + ".y", dtype.value_or(x.matrix.dtype == DType::f16 ? DType::f16 : DType::bf16),
               x.shape};
  y.shape.back() = weights.outputs();
  return {layer, y};
}

}  // namespace

void execute(const RunCommand& command, Device device) {
  announce(device);
  const Checkpoint checkpoint = command.checkpoint.open();
  const TensorFile inputs = TensorFile::open(command.input);
  std::vector<Call> calls;
  std::vector<TensorSpec> outputs;
  for (const std::string& name : inputs.names()) {
    if (!name.ends_with(input_suffix)) continue;
    outputs.push_back(calls.emplace_back(plan_call(checkpoint, name, inputs.read(name), command.dtype)).y);
  }
  if (calls.empty()) {
    throw std::runtime_error(fmt::format("'{}' has no tensor named after a layer, such as '{}{}'",
                                         command.input, checkpoint.layers().front(), input_suffix));
  }

  const LinearOptions options = command.options.resolved();
  std::vector<std::filesystem::path> sources = checkpoint.files();
  sources.emplace_back(command.input);
  if (command.options.cache_file) sources.emplace_back(*command.options.cache_file);
  TensorFileWriter writer(command.output.path, outputs, command.output.if_exists(), sources);
  for (const Call& call : calls) {
    const std::string name = call.layer + std::string(input_suffix);
    const Tensor given = inputs.read(name);
    const OwnedMatrix x = OwnedMatrix::converted(given.matrix, call.y.dtype);
    check_range(fmt::format("tensor '{}'", name), given.matrix, x.view);
    const OwnedMatrix y = apply(checkpoint.weights(call.layer), x.view, device, options);
    check_range(fmt::format("the result '{}'", call.y.name), x.view, y.view);
    writer.write(call.y.name, y.view);
  }
  writer.commit();
  say("Wrote the outputs of {} to {}", counted(calls.size(), "layer"), command.output.path);
}

}  // namespace garfish::cli
