#include <algorithm>
#include <charconv>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "garfish/checkpoint.hpp"
#include "garfish/diagnostics.hpp"
#include "owned_matrix.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

/// A layer to time, which stands for `count` like it.
struct Workload {
  Workload(std::int64_t n, std::int64_t k, const Scheme& quantized_as)
      : outputs(n), inputs(k), scheme(quantized_as) {}

  std::int64_t outputs;
  std::int64_t inputs;
  Scheme scheme;
  std::optional<Weights> stored;  ///< A checkpoint's own weights, in place of random ones.
  int count = 1;
  std::vector<Timing> timings;  ///< One for each number of tokens.
};

/// The four linear layers of a decoder block, with q, k and v fused, and gate and up.
std::vector<Workload> llama_block(std::int64_t hidden, std::int64_t intermediate, const Scheme& scheme) {
  constexpr std::int64_t key_value_outputs = 2048;
  return {{hidden + key_value_outputs, hidden, scheme},
          {hidden, hidden, scheme},
          {2 * intermediate, hidden, scheme},
          {hidden, intermediate, scheme}};
}

/// Each distinct layer once. A scheme in the arguments keeps only the shapes.
std::vector<Workload> checkpoint_layers(const Checkpoint& checkpoint, const SchemeChoice& choice) {
  std::vector<Workload> workloads;
  for (const std::string& layer : checkpoint.layers()) {
    const Weights weights = checkpoint.weights(layer);
    const Scheme scheme = choice.applied_to(weights.scheme);
    const auto same = std::ranges::find_if(workloads, [&](const Workload& other) {
      return other.outputs == weights.outputs() && other.inputs == weights.inputs() && other.scheme == scheme;
    });
    if (same != workloads.end()) {
      ++same->count;
    } else {
      workloads.emplace_back(weights.outputs(), weights.inputs(), scheme);
      if (scheme == weights.scheme) workloads.back().stored = weights;
    }
  }
  return workloads;
}

std::vector<Workload> model_layers(const std::string& model, const SchemeChoice& choice) {
  if (model == "llama3-8b") return llama_block(4096, 14336, choice.applied_to({}));
  if (model == "llama3-70b") return llama_block(8192, 28672, choice.applied_to({}));
  if (std::error_code ignored; !std::filesystem::exists(model, ignored)) {
    throw UsageError(
        fmt::format("--model is '{}' but must be llama3-8b, llama3-70b or a checkpoint's folder", model));
  }
  return checkpoint_layers(Checkpoint::open(model), choice);
}

Workload parse_shape(std::string_view shape, const Scheme& scheme) {
  const auto dimension = [shape](std::string_view text) {
    constexpr std::int64_t greatest = 1 << 24;
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error == std::errc{} && end == text.end() && value >= 1 && value <= greatest) return value;
    throw UsageError(fmt::format("--shape is '{}' but must be NxK, each from 1 to {}", shape, greatest));
  };
  const std::size_t cross = shape.find_first_of("xX");
  return {dimension(shape.substr(0, cross)),
          dimension(cross == std::string_view::npos ? "" : shape.substr(cross + 1)), scheme};
}

std::vector<Workload> list_workloads(const BenchCommand& command) {
  std::vector<Workload> workloads;
  if (command.model || command.shapes.empty())
    workloads = model_layers(command.model.value_or("llama3-8b"), command.scheme);
  for (const std::string& shape : command.shapes)
    workloads.push_back(parse_shape(shape, command.scheme.applied_to({})));
  return workloads;
}

std::vector<std::int64_t> usual_tokens(Device device) {
  if (device.is_cuda()) return {1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096};
  return {1, 16};
}

Weights weights_of(const Workload& workload, DType dtype, Device device) {
  if (workload.stored) return workload.stored->to(device);
  const OwnedMatrix dense(dtype, workload.outputs, workload.inputs, device);
  fill_random(dense.view, 0.02F, 1);
  const bool symmetric = workload.scheme.zero_kind == ZeroKind::symmetric;
  return quantize(dense.view, workload.scheme, symmetric ? QuantizeMethod::absmax : QuantizeMethod::minmax);
}

void measure(std::vector<Workload>& workloads, const std::vector<std::int64_t>& tokens,
             const BenchCommand& command, Device device) {
  const BenchmarkOptions options{
      .tactics = command.tactics == 0 ? std::numeric_limits<int>::max() : command.tactics,
      .portable = command.portable};
  Progress progress;
  std::size_t done = 0;
  for (Workload& workload : workloads) {
    const Weights weights = weights_of(workload, command.dtype, device);
    for (const std::int64_t count : tokens) {
      progress.show(fmt::format("{} x {}, M = {}", workload.outputs, workload.inputs, count), done++,
                    workloads.size() * tokens.size());
      workload.timings.push_back(benchmark(weights, command.dtype, device, count, options));
    }
  }
}

void print_json(const std::vector<Workload>& workloads, const std::vector<std::int64_t>& tokens,
                const std::string& device) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](std::optional<double> us) { return us ? Json(*us) : Json(); };
  Json rows = Json::array();
  for (const Workload& workload : workloads) {
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      const Timing& timing = workload.timings[index];
      rows.push_back({{"scheme", workload.scheme.name()},
                      {"n", workload.outputs},
                      {"k", workload.inputs},
                      {"m", tokens[index]},
                      {"us", timing.plain_us},
                      {"chained_us", timing.chained_us},
                      {"cublas_us", or_null(timing.cublas_us)},
                      {"floor_us", or_null(timing.floor_us)}});
    }
  }
  print_line(Json{{"device", device}, {"rows", rows}}.dump());
}

/// The time for all the layers that the workloads stand for.
Timing sum_of(const std::vector<Workload>& workloads, std::size_t index) {
  Timing sum{.cublas_us = 0, .floor_us = 0, .tactic = ""};
  for (const Workload& workload : workloads) {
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

void print_table(const std::vector<Workload>& workloads, const std::vector<std::int64_t>& tokens) {
  Table table(">>><>>>>><", {"M", "N x K", "Layers", "Scheme", "Plain", "Chained", "cuBLASLt", "Speed-up",
                             "Floor", "Tactic"});
  const auto cell = [](std::optional<double> us) { return us ? fmt::format("{:.1f}", *us) : "-"; };
  for (std::size_t index = 0; index < tokens.size(); ++index) {
    const auto add = [&](const std::string& shape, int count, const std::string& scheme,
                         const Timing& timing) {
      table.add({std::to_string(tokens[index]), shape, std::to_string(count), scheme, cell(timing.plain_us),
                 cell(timing.chained_us), cell(timing.cublas_us),
                 timing.cublas_us ? fmt::format("{:.2f}x", *timing.cublas_us / timing.plain_us) : "-",
                 cell(timing.floor_us), timing.tactic});
    };
    int layers = 0;
    for (const Workload& workload : workloads) {
      add(fmt::format("{} x {}", workload.outputs, workload.inputs), workload.count,
          describe(workload.scheme), workload.timings[index]);
      layers += workload.count;
    }
    if (layers > 1) add("sum", layers, "", sum_of(workloads, index));
  }
  table.print();
}

}  // namespace

void execute(const BenchCommand& command, Device device) {
  const std::string device_name = describe(device);
  std::vector<Workload> workloads = list_workloads(command);
  const std::vector<std::int64_t> tokens = command.tokens.empty() ? usual_tokens(device) : command.tokens;
  if (!command.json) announce(device);
  measure(workloads, tokens, command, device);
  if (command.json) {
    print_json(workloads, tokens, device_name);
    return;
  }
  print_table(workloads, tokens);
  say("Microseconds a call, with {} activations. The speed-up is of plain calls over cuBLASLt on dense "
      "weights.",
      name(command.dtype));
  print_line("Outputs were checked against the reference, large ones by a sample.");
}

}  // namespace garfish::cli
