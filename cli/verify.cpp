#include <fmt/ranges.h>

#include <algorithm>

#include "apply.hpp"
#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/diagnostics.hpp"
#include "shards.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

/// On a GPU these reach both sides of the change from the kernel for few tokens to the one for many.
std::vector<std::int64_t> usual_tokens(Device device) {
  if (device.is_cuda()) return {1, 16, 17, 64, 300};
  return {1, 3, 17};
}

/// Many verifications as one.
struct Tally {
  std::size_t runs = 0;
  std::size_t misses = 0;
  double worst_error = 0;
  std::int64_t compared = 0;
  std::int64_t total = 0;

  void add(const Tally& other) {
    runs += other.runs;
    misses += other.misses;
    worst_error = std::max(worst_error, other.worst_error);
    compared += other.compared;
    total += other.total;
  }

  void add(const Verification& result) {
    add(Tally{1, result.passed ? 0U : 1U, result.worst_error, result.compared, result.total});
  }
};

/// Checks a `Linear` or `Experts` against the reference for its weights.
template <class Layer, class LayerWeights>
void verify_tactics(const VerifyCommand& command, const std::string& subject, const Layer& layer,
                    const LayerWeights& weights, Tally& tally) {
  const auto check = [&](const Layer& variant, std::int64_t tokens) {
    const Verification result = verify(variant, weights, tokens);
    tally.add(result);
    if (result.passed) return;
    say("MISS  {} at M = {} with {}: {:.3g} of the error bound, relative error {:.3g}", subject, tokens,
        variant.tactic(tokens).name(), result.worst_error, result.relative_error);
  };
  for (const std::int64_t tokens : command.tokens) {
    if (command.all_tactics) {
      for (const Tactic& tactic : layer.tactics(tokens)) check(layer.with_tactic(tactic), tokens);
    } else {
      check(layer, tokens);
    }
  }
}

/// Checks one layer, or one of its shards, against its own reference.
void verify_weights(const VerifyCommand& command, const std::string& subject, const Weights& weights,
                    DType dtype, Device device, Tally& tally) {
  verify_tactics(command, subject, Linear(weights, dtype, device, command.options.given), weights.to(device),
                 tally);
}

void verify_weights(const VerifyCommand& command, const std::string& subject, const ExpertWeights& weights,
                    DType dtype, Device device, Tally& tally) {
  verify_tactics(command, subject, Experts(weights, dtype, device, command.options.given), weights, tally);
}

void verify_shards(const VerifyCommand& command, const std::string& layer_name, const Weights& weights,
                   DType dtype, Device device, Tally& tally) {
  for (const Axis axis : {Axis::outputs, Axis::inputs}) {
    const char* const letter = axis == Axis::outputs ? "N" : "K";
    const Shards shards(weights, axis, command.ranks);
    for (std::size_t rank = 0; rank < shards.parts().size(); ++rank) {
      verify_weights(command, fmt::format("{}, shard {} along {},", layer_name, rank, letter),
                     shards.parts()[rank], dtype, device, tally);
    }
    const bool is_whole =
        shards.hold_the_weights() && shards.give_the_outputs(dtype, device, command.options.given);
    tally.add({.passed = is_whole});
    if (!is_whole) say("MISS  {}: its shards along {} do not give the whole", layer_name, letter);
  }
}

void verify_shards(const VerifyCommand& command, const std::string& layer_name, const ExpertWeights& weights,
                   DType dtype, Device device, Tally& tally) {
  for (const ExpertAxis axis : {ExpertAxis::experts, ExpertAxis::intermediate}) {
    const char* const letter = axis == ExpertAxis::experts ? "E" : "I";
    if (axis == ExpertAxis::intermediate && weights.expert(0).down.input_order.data != nullptr) {
      say("skip  {}: experts with act-order are not divided along I", layer_name);
      continue;
    }
    const std::vector<ExpertWeights> parts = shards_of(weights, axis, command.ranks);
    for (std::size_t rank = 0; rank < parts.size(); ++rank) {
      verify_weights(command, fmt::format("{}, shard {} along {},", layer_name, rank, letter), parts[rank],
                     dtype, device, tally);
    }
    const bool is_whole = add_up(parts, weights, dtype, device, command.options.given);
    tally.add({.passed = is_whole});
    if (!is_whole) say("MISS  {}: its shards along {} do not give the whole", layer_name, letter);
  }
}

/// `form` is the layer's shape and scheme.
template <class LayerWeights>
void verify_and_report(const VerifyCommand& command, const std::string& layer_name, const std::string& form,
                       const LayerWeights& weights, DType dtype, Device device, Tally& overall) {
  Tally tally;
  verify_weights(command, layer_name, weights, dtype, device, tally);
  if (command.ranks > 1) verify_shards(command, layer_name, weights, dtype, device, tally);
  overall.add(tally);
  if (tally.misses > 0) return;
  say("ok    {} ({}, {}): {:.2f} of the error bound{}", layer_name, form, name(dtype), tally.worst_error,
      tally.compared < tally.total ? ", sampled" : "");
}

void verify_layer(const VerifyCommand& command, const std::string& layer_name, const Weights& weights,
                  Device wanted, Tally& overall) {
  const DType dtype = command.dtype && !weights.scheme.is_dense() ? *command.dtype : usual_dtype(weights);
  const std::string form =
      fmt::format("{} x {}, {}", weights.outputs(), weights.inputs(), weights.scheme.description());
  verify_and_report(command, layer_name, form, weights, dtype,
                    device_for(dtype, command.options.given, wanted), overall);
}

void verify_layer(const VerifyCommand& command, const std::string& layer_name, const ExpertWeights& weights,
                  Device device, Tally& overall) {
  const Expert first = weights.expert(0);
  const bool has_dense = first.up.scheme.is_dense() || first.down.scheme.is_dense();
  const DType dtype = command.dtype && !has_dense ? *command.dtype : usual_dtype(first);
  const ExpertsSpec spec = ExpertsSpec::of(weights, dtype);
  const std::string form =
      fmt::format("{}, {}", describe_shape(spec), describe_schemes(spec.up.scheme, spec.down.scheme));
  verify_and_report(command, layer_name, form, weights, dtype, device, overall);
}

}  // namespace

void execute(const VerifyCommand& command, Device device) {
  announce(device);
  const Checkpoint checkpoint = command.checkpoint.open();
  mention_skipped(checkpoint.skipped_layers());
  VerifyCommand settled = command;
  settled.options.given = command.options.resolved();
  if (settled.tokens.empty()) settled.tokens = usual_tokens(device);
  Tally tally;
  std::vector<std::string> layers = checkpoint.layers();
  layers.insert(layers.end(), checkpoint.dense_layers().begin(), checkpoint.dense_layers().end());
  for (const std::string& layer : layers)
    verify_layer(settled, layer, checkpoint.weights(layer), device, tally);
  for (const std::string& layer : checkpoint.expert_layers())
    verify_layer(settled, layer, checkpoint.experts(layer), device, tally);

  if (tally.compared < tally.total) {
    say("Large outputs were sampled: {} of {} were compared, and the rest checked for having been written",
        tally.compared, tally.total);
  }
  if (tally.misses > 0) {
    throw std::runtime_error(
        fmt::format("{} of {} missed the reference", tally.misses, counted(tally.runs, "run")));
  }
  if (command.ranks > 1) {
    say("{} shards of each layer give the whole, along N and along K{}", command.ranks,
        checkpoint.expert_layers().empty() ? "" : ", or for experts along E and along I");
  }
  say("Verified {} at M = {} in {}; the worst error is {:.2f} of its bound",
      counted(layers.size() + checkpoint.expert_layers().size(), "layer"), fmt::join(settled.tokens, ", "),
      counted(tally.runs, "run"), tally.worst_error);
}

}  // namespace garfish::cli
