#include <fmt/ranges.h>

#include <algorithm>

#include "apply.hpp"
#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "overflow.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

constexpr const char* input_suffix = ".x";
constexpr const char* ids_suffix = ".expert_ids";
constexpr const char* weights_suffix = ".expert_weights";

/// One layer to apply.
struct Call {
  std::string layer;
  bool has_experts;
  TensorSpec y;
};

void check_routing(const std::string& layer, const TensorFile& inputs, std::vector<std::int64_t> shape,
                   std::int32_t top_k) {
  shape.back() = top_k;
  const auto check = [&](const char* suffix, const Tensor& given) {
    if (given.shape == shape) return;
    throw std::runtime_error(
        fmt::format("tensor '{}{}' has the shape [{}], but x and the model's top {} need [{}]", layer, suffix,
                    fmt::join(given.shape, ", "), top_k, fmt::join(shape, ", ")));
  };
  check(ids_suffix, inputs.read_integers(layer + ids_suffix));
  check(weights_suffix, inputs.read(layer + weights_suffix));
}

Call plan_call(const Checkpoint& checkpoint, const std::string& name, const TensorFile& inputs,
               std::optional<DType> dtype) {
  const std::string layer = name.substr(0, name.rfind('.'));
  const Tensor x = inputs.read(name);
  const bool has_experts =
      std::ranges::count(checkpoint.expert_layers(), layer) > 0 || inputs.contains(layer + ids_suffix);
  const Weights first = has_experts ? checkpoint.experts(layer).expert(0).up : checkpoint.weights(layer);
  if (x.shape.empty() || x.shape.back() != first.inputs()) {
    throw std::runtime_error(fmt::format("tensor '{}' has the shape [{}], but its layer has {} inputs", name,
                                         fmt::join(x.shape, ", "), first.inputs()));
  }
  TensorSpec y{layer + ".y", dtype.value_or(x.matrix.dtype == DType::f16 ? DType::f16 : DType::bf16),
               x.shape};
  if (has_experts) {
    check_routing(layer, inputs, x.shape, checkpoint.experts(layer).mixture.top_k);
  } else {
    y.shape.back() = first.outputs();
  }
  return {layer, has_experts, y};
}

OwnedMatrix output_of(const Call& call, const Checkpoint& checkpoint, const TensorFile& inputs,
                      const ConstMatrix& x, Device device, const LinearOptions& options) {
  if (!call.has_experts) return apply(checkpoint.weights(call.layer), x, device, options);
  const Tensor ids = inputs.read_integers(call.layer + ids_suffix);
  const Tensor weights = inputs.read(call.layer + weights_suffix);
  return apply(checkpoint.experts(call.layer), x, {ids.matrix, weights.matrix}, device, options);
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
    outputs.push_back(calls.emplace_back(plan_call(checkpoint, name, inputs, command.dtype)).y);
  }
  if (calls.empty()) {
    const auto& layers = checkpoint.layers().empty() ? checkpoint.expert_layers() : checkpoint.layers();
    throw std::runtime_error(fmt::format("'{}' has no tensor named after a layer, such as '{}{}'",
                                         command.input, layers.front(), input_suffix));
  }

  const LinearOptions options = command.options.resolved();
  std::vector<std::filesystem::path> sources = checkpoint.files();
  sources.emplace_back(command.input);
  if (command.options.cache_file) sources.emplace_back(*command.options.cache_file);
  TensorFileWriter writer(command.output.path, outputs, command.output.if_exists(), sources);
  for (const Call& call : calls) {
    const std::string name = call.layer + input_suffix;
    const Tensor given = inputs.read(name);
    const OwnedMatrix x = OwnedMatrix::converted(given.matrix, call.y.dtype);
    check_range(fmt::format("tensor '{}'", name), given.matrix, x.view);
    const OwnedMatrix y = output_of(call, checkpoint, inputs, x.view, device, options);
    check_range(fmt::format("the result '{}'", call.y.name), x.view, y.view);
    writer.write(call.y.name, y.view);
  }
  writer.commit();
  say("Wrote the outputs of {} to {}", counted(calls.size(), "layer"), command.output.path);
}

}  // namespace garfish::cli
