#include <fmt/ranges.h>

#include <algorithm>

#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/diagnostics.hpp"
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

  void add(const Verification& result) {
    ++runs;
    if (!result.passed) ++misses;
    worst_error = std::max(worst_error, result.worst_error);
    compared += result.compared;
    total += result.total;
  }
};

void verify_layer(const VerifyCommand& command, const std::string& layer_name, const Weights& weights,
                  Device device, Tally& overall) {
  const DType dtype = command.dtype.value_or(usual_dtype(weights));
  const Linear layer(weights, dtype, device, command.options.given);
  const Weights local = weights.to(device);
  Tally tally;
  const auto check = [&](const Linear& variant, std::int64_t tokens) {
    const Verification result = verify(variant, local, tokens);
    tally.add(result);
    overall.add(result);
    if (result.passed) return;
    say("MISS  {} at M = {} with {}: {:.3g} of the error bound, relative error {:.3g}", layer_name, tokens,
        variant.tactic(tokens).name(), result.worst_error, result.relative_error);
  };
  for (const std::int64_t tokens : command.tokens) {
    if (command.all_tactics) {
      for (const Tactic& tactic : layer.tactics(tokens)) check(layer.with_tactic(tactic), tokens);
    } else {
      check(layer, tokens);
    }
  }
  if (tally.misses > 0) return;
  say("ok    {} ({} x {}, {}, {}): {:.2f} of the error bound{}", layer_name, weights.outputs(),
      weights.inputs(), describe(weights.scheme), name(dtype), tally.worst_error,
      tally.compared < tally.total ? ", sampled" : "");
}

}  // namespace

void execute(const VerifyCommand& command, Device device) {
  announce(device);
  const Checkpoint checkpoint = Checkpoint::open(command.checkpoint);
  VerifyCommand settled = command;
  settled.options.given = command.options.resolved();
  if (settled.tokens.empty()) settled.tokens = usual_tokens(device);
  Tally tally;
  for (const std::string& layer : checkpoint.layers())
    verify_layer(settled, layer, checkpoint.weights(layer), device, tally);
  for (const std::string& layer : checkpoint.dense_layers())
    say("dense {}: not quantized, so not run", layer);

  if (tally.compared < tally.total) {
    say("Large outputs were sampled: {} of {} were compared, and the rest checked for having been written",
        tally.compared, tally.total);
  }
  if (tally.misses > 0) {
    throw std::runtime_error(
        fmt::format("{} of {} missed the reference", tally.misses, counted(tally.runs, "run")));
  }
  say("Verified {} at M = {} in {}; the worst error is {:.2f} of its bound",
      counted(checkpoint.layers().size(), "layer"), fmt::join(settled.tokens, ", "),
      counted(tally.runs, "run"), tally.worst_error);
}

}  // namespace garfish::cli
