#include <algorithm>
#include <chrono>

#include "commands.hpp"
#include "garfish/tuning.hpp"
#include "terminal.hpp"
#include "workloads.hpp"

namespace garfish::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void print_candidates(std::int64_t weights_for_a_token, const TunedRange& range) {
  const double operations =
      2.0 * static_cast<double>(weights_for_a_token) * static_cast<double>(range.last_tokens);
  Table table(">>>><", {"M", "Time", "Workspace", "TFLOP/s", "Candidate"});
  for (const Candidate& candidate : range.candidates) {
    const bool ran = candidate.failure.empty();
    table.add({std::to_string(range.last_tokens), ran ? fmt::format("{:.2f}", candidate.us) : "failed",
               describe_bytes(static_cast<std::int64_t>(candidate.workspace_size)),
               ran ? fmt::format("{:.3g}", operations / candidate.us * 1e-6) : "-",
               ran ? candidate.tactic : candidate.tactic + ": " + candidate.failure});
  }
  table.print();
}

void print_ranges(const TuningReport& report) {
  Table table(">>>>><", {"M", "Before", "After", "Gain", "Tried", "Tactic"});
  for (const TunedRange& range : report.ranges) {
    const std::optional<double> before = range.untuned_us;
    table.add({range.first_tokens < range.last_tokens
                   ? fmt::format("{}-{}", range.first_tokens, range.last_tokens)
                   : std::to_string(range.last_tokens),
               before ? fmt::format("{:.1f}", *before) : "failed", fmt::format("{:.1f}", range.us),
               before ? fmt::format("{:.2f}x", *before / range.us) : "-",
               range.candidates.empty() ? "cached" : std::to_string(range.candidates.size()), range.tactic});
  }
  table.print();
}

template <class Kind>
TuningReport tune_with_progress(const Kind& workload, Device device, const LinearOptions& layer_options,
                                TuneOptions options) {
  Progress progress;
  options.progress = [&](std::int64_t tokens, std::size_t done, std::size_t total) {
    progress.show(fmt::format("{}, M = {}", workload.shape(), tokens), done, total);
  };
  return tune(workload.spec, device, layer_options, options);
}

}  // namespace

void execute(const TuneCommand& command, Device device) {
  const Workloads workloads = list_workloads(command.layers, DenseLayers::included);
  announce(device);
  const LinearOptions layer_options = command.options.resolved();
  TuneOptions options{.retune = command.retune, .tokens = command.tokens};
  options.max_tokens = command.max_tokens.value_or(device.is_cuda() ? options.max_tokens : 64);

  const Clock::time_point start = Clock::now();
  std::size_t shapes_left = workloads.size();
  std::size_t tuned = 0;
  std::size_t cached = 0;
  bool complete = true;
  bool saved = !layer_options.cache.file().empty();
  const auto tune_and_report = [&](const auto& workload) {
    if (const std::optional<double> total = command.budget_seconds) {
      // Each gets at least its share, and also what those before it left over.
      options.budget_seconds = std::max(*total / static_cast<double>(workloads.size()),
                                        (*total - seconds_since(start)) / static_cast<double>(shapes_left--));
    }
    const TuningReport report = tune_with_progress(workload, device, layer_options, options);
    complete = complete && report.complete;
    saved = saved && report.saved;
    print_line("");
    say("{}, {}, {} activations", workload.shape(), workload.scheme(), name(workload.activation_dtype()));
    for (const TunedRange& range : report.ranges) {
      ++(range.candidates.empty() ? cached : tuned);
      if (command.verbose && !range.candidates.empty())
        print_candidates(workload.weights_for_a_token(), range);
    }
    if (!report.ranges.empty()) print_ranges(report);
  };
  std::ranges::for_each(workloads.linear, tune_and_report);
  std::ranges::for_each(workloads.experts, tune_and_report);

  print_line("");
  print_line(
      "Times are microseconds a call at the last M of a row. Any M in no row keeps the cost model's choice.");
  say("Tuned {} in {:.1f} s, and found {} in the cache", counted(tuned, "range"), seconds_since(start),
      cached);
  if (!complete)
    say("The budget did not reach every range; {} to go on",
        tuned > 0 ? "run this again" : "give a larger --budget");
  if (saved) {
    say("Cache: {}", layer_options.cache.file().native());
  } else {
    print_line("Not saved: give --cache a file that can be written");
  }
}

}  // namespace garfish::cli
