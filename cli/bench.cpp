#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "garfish/diagnostics.hpp"
#include "terminal.hpp"
#include "workloads.hpp"

namespace garfish::cli {
namespace {

using Json = nlohmann::ordered_json;

/// A workload of either kind, as the reports show it.
struct Measured {
  template <class Kind>
  Measured(const Kind& workload, Json keys)
      : shape(workload.shape()),
        scheme(workload.scheme()),
        activation_dtype(workload.activation_dtype()),
        count(workload.count),
        json(std::move(keys)) {}

  std::string shape;
  std::string scheme;
  DType activation_dtype;
  int count;
  Json json;                    ///< What each of its rows starts with.
  std::vector<Timing> timings;  ///< One for each number of tokens.
};

Json keys_of(const LayerSpec& spec) {
  return {{"scheme", spec.scheme.name()}, {"n", spec.outputs}, {"k", spec.inputs}};
}

Json keys_of(const ExpertsSpec& spec) {
  Json keys = keys_of(spec.up);
  keys.update(Json{{"experts", spec.mixture.experts},
                   {"top_k", spec.mixture.top_k},
                   {"hidden_size", spec.hidden_size()},
                   {"intermediate_size", spec.intermediate_size()}});
  return keys;
}

std::vector<std::int64_t> usual_tokens(Device device) {
  if (device.is_cuda()) return {1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096};
  return {1, 16};
}

BenchmarkOptions what_to_time(const BenchCommand& command) {
  BenchmarkOptions options;
  options.rounded_input = command.rounded_input;
  options.skewed_routing = command.skewed_routing;
  options.plain = command.only != Calls::chained;
  options.chained = command.only != Calls::plain;
  options.cublas = !command.only;
  return options;
}

/// A time that was not taken is 0.
std::optional<double> if_timed(double us) {
  return us > 0 ? std::optional(us) : std::nullopt;
}

std::vector<Measured> measure(const Workloads& workloads, const std::vector<std::int64_t>& tokens,
                              const LinearOptions& options, const BenchmarkOptions& timed, Device device) {
  std::vector<Measured> results;
  Progress progress;
  std::size_t done = 0;
  for (const Workload& workload : workloads.linear) {
    const Weights weights =
        workload.stored ? workload.stored->to(device) : sample_weights(workload.spec, device);
    Measured& result = results.emplace_back(workload, keys_of(workload.spec));
    for (const std::int64_t count : tokens) {
      progress.show(fmt::format("{}, M = {}", workload.shape(), count), done++,
                    workloads.size() * tokens.size());
      result.timings.push_back(
          benchmark(weights, workload.spec.activation_dtype, device, count, options, timed));
    }
  }
  for (const ExpertsWorkload& workload : workloads.experts) {
    progress.show(workload.shape(), results.size() * tokens.size(), workloads.size() * tokens.size());
    const ExpertWeights weights = workload.stored ? *workload.stored : sample_weights(workload.spec, device);
    results.emplace_back(workload, keys_of(workload.spec)).timings =
        benchmark(weights, workload.activation_dtype(), device, tokens, options, timed);
  }
  return results;
}

void print_json(const std::vector<Measured>& workloads, const std::vector<std::int64_t>& tokens,
                const std::string& device) {
  const auto or_null = [](std::optional<double> us) { return us ? Json(*us) : Json(); };
  Json rows = Json::array();
  for (const Measured& workload : workloads) {
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      const Timing& timing = workload.timings[index];
      rows.push_back(workload.json);
      rows.back().update(Json{{"m", tokens[index]},
                              {"us", or_null(if_timed(timing.plain_us))},
                              {"chained_us", or_null(if_timed(timing.chained_us))},
                              {"cublas_us", or_null(timing.cublas_us)},
                              {"floor_us", or_null(timing.floor_us)},
                              {"tuned", timing.tuned}});
    }
  }
  print_line(Json{{"device", device}, {"rows", rows}}.dump());
}

/// The time for all the layers that the workloads stand for.
Timing sum_of(const std::vector<Measured>& workloads, std::size_t index) {
  Timing sum{.cublas_us = 0, .floor_us = 0, .tactic = ""};
  for (const Measured& workload : workloads) {
    const auto add = [&](std::optional<double>& total, std::optional<double> us) {
      total = total && us ? std::optional(*total + workload.count * *us) : std::nullopt;
    };
    const Timing& timing = workload.timings[index];
    sum.plain_us += workload.count * timing.plain_us;
    sum.chained_us += workload.count * timing.chained_us;
    add(sum.cublas_us, timing.cublas_us);
    add(sum.floor_us, timing.floor_us);
  }
  return sum;
}

void print_table(const std::vector<Measured>& workloads, const std::vector<std::int64_t>& tokens) {
  Table table(">>><>>>>><", {"M", "N x K", "Layers", "Scheme", "Plain", "Chained", "cuBLASLt", "Speed-up",
                             "Floor", "Tactic"});
  const auto cell = [](std::optional<double> us) { return us ? fmt::format("{:.1f}", *us) : "-"; };
  for (std::size_t index = 0; index < tokens.size(); ++index) {
    const auto add = [&](const std::string& shape, int count, const std::string& scheme,
                         const Timing& timing) {
      table.add({std::to_string(tokens[index]), shape, std::to_string(count), scheme,
                 cell(if_timed(timing.plain_us)), cell(if_timed(timing.chained_us)), cell(timing.cublas_us),
                 timing.cublas_us ? fmt::format("{:.2f}x", *timing.cublas_us / timing.plain_us) : "-",
                 cell(timing.floor_us), timing.tactic});
    };
    int layers = 0;
    for (const Measured& workload : workloads) {
      add(workload.shape, workload.count, workload.scheme, workload.timings[index]);
      layers += workload.count;
    }
    if (layers > 1) add("sum", layers, "", sum_of(workloads, index));
  }
  table.print();
}

void print_tuning(const std::vector<Measured>& workloads) {
  std::size_t tuned = 0;
  std::size_t total = 0;
  for (const Measured& workload : workloads) {
    tuned += std::ranges::count_if(workload.timings, &Timing::tuned);
    total += workload.timings.size();
  }
  if (tuned == 0) {
    print_line("Untuned: the cost model chose every tactic. 'garfish tune' times them instead.");
  } else {
    say("Tuned: the cache had a result for {} of {}.", tuned, counted(total, "row"));
  }
}

}  // namespace

void execute(const BenchCommand& command, Device device) {
  const std::vector<std::int64_t> tokens = command.tokens.empty() ? usual_tokens(device) : command.tokens;
  if (command.ranks) {
    bench_ranks(command, *command.ranks, tokens, device);
    return;
  }
  const std::string device_name = describe(device);
  const Workloads workloads = list_workloads(command.layers, DenseLayers::left_out);
  if (command.skewed_routing && workloads.experts.empty())
    throw UsageError("--skewed-routing needs a --model with experts");
  if (!command.json) announce(device);
  LinearOptions options = command.options.resolved();
  if (command.untuned) options.cache = TuningCache::in_memory();
  const std::vector<Measured> results = measure(workloads, tokens, options, what_to_time(command), device);
  if (command.json) {
    print_json(results, tokens, device_name);
    return;
  }
  print_table(results, tokens);
  say("Microseconds a call, with {} activations. The speed-up is of plain calls over cuBLASLt on dense "
      "weights.",
      name(results.front().activation_dtype));
  if (!workloads.experts.empty()) {
    say("Experts are timed from ids to y, with {} routing.", command.skewed_routing ? "skewed" : "uniform");
  }
  print_line("Outputs were checked against the reference, large ones by a sample.");
  print_tuning(results);
}

}  // namespace garfish::cli
