#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "garfish/diagnostics.hpp"
#include "terminal.hpp"
#include "workloads.hpp"

namespace garfish::cli {
namespace {

struct Measured : Workload {
  RanksBenchmark result;
};

void print_json(const std::vector<Measured>& workloads, const std::vector<std::int64_t>& tokens, int ranks,
                const std::string& device) {
  using Json = nlohmann::ordered_json;
  Json rows = Json::array();
  for (const Measured& workload : workloads) {
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      const RanksTiming& timing = workload.result.timings[index];
      rows.push_back({{"scheme", workload.spec.scheme.name()},
                      {"n", workload.spec.outputs},
                      {"k", workload.spec.inputs},
                      {"m", tokens[index]},
                      {"fused_us", timing.fused_us},
                      {"separate_us", timing.separate_us},
                      {"forward_us", timing.forward_us},
                      {"all_reduce_us", timing.all_reduce_us}});
    }
  }
  const RanksBenchmark& first = workloads.front().result;
  print_line(Json{
      {"device", device},
      {"ranks", ranks},
      {"placement", first.placement},
      {"transport", first.transport},
      {"rows",
       rows}}.dump());
}

void print_table(const std::vector<Measured>& workloads, const std::vector<std::int64_t>& tokens) {
  Table table(">><>>>>><",
              {"M", "N x K", "Scheme", "Fused", "Separate", "Speed-up", "Forward", "All-reduce", "Tactic"});
  const auto cell = [](double us) { return fmt::format("{:.1f}", us); };
  for (const Measured& workload : workloads) {
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      const RanksTiming& timing = workload.result.timings[index];
      table.add({std::to_string(tokens[index]), workload.shape(), workload.spec.scheme.description(),
                 cell(timing.fused_us), cell(timing.separate_us),
                 fmt::format("{:.2f}x", timing.separate_us / timing.fused_us), cell(timing.forward_us),
                 cell(timing.all_reduce_us), timing.tactic});
    }
  }
  table.print();
}

}  // namespace

void bench_ranks(const BenchCommand& command, int ranks, const std::vector<std::int64_t>& tokens,
                 Device device) {
  const std::string device_name = describe(device);
  const auto [workloads, experts] = list_workloads(command.layers, DenseLayers::left_out);
  if (!experts.empty())
    throw UsageError("--ranks times linear layers, and this model has experts; name layers with --shape");
  if (!command.json) announce(device);
  LinearOptions options = command.options.resolved();
  if (!command.options.cache_file) options.cache = TuningCache::in_memory();

  std::vector<Measured> results;
  for (Progress progress; const Workload& workload : workloads) {
    progress.show(workload.shape(), results.size(), workloads.size());
    const Weights weights = workload.stored ? *workload.stored : sample_weights(workload.spec, device);
    results.push_back({workload, benchmark_ranks(weights, workload.spec.activation_dtype, device, ranks,
                                                 tokens, options, !command.untuned)});
  }
  if (command.json) {
    print_json(results, tokens, ranks, device_name);
    return;
  }
  say("Ranks: {}. Transport: {}.", results.front().result.placement, results.front().result.transport);
  print_table(results, tokens);
  say("Microseconds a chained call on the slowest rank, with {} tactics. K is divided among the ranks.",
      command.untuned ? "untuned" : "tuned");
  print_line("Separate is forward and then the fastest plain all-reduce; the next columns are each alone.");
  print_line("Parts were checked against the reference, and sums against the parts, large ones by a sample.");
}

}  // namespace garfish::cli
