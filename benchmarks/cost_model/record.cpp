// Usage: record_times OUTPUT.json [TACTICS [THINNING [CASE...]]]
//
// Times the most promising tactics of many layers, chained, for `fit_costs`. Outputs are not checked.
// TACTICS is the most for each problem. For a quick look, time one of THINNING problems, or only some cases.

#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cases.hpp"
#include "cuda/tactics/cost_model.hpp"
#include "diagnostics/cold_copies.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish::costs {
namespace {

using nlohmann::ordered_json;

struct Shape {
  std::int64_t outputs;
  std::int64_t inputs;
};

/// The blocks of Llama 3 8B, 70B and an eighth of 70B, of Qwen2.5 7B and Qwen3 32B, and made-up shapes
/// between and below those. benchmarks/sweep.py judges the result on other models, which must stay out of
/// this list.
constexpr Shape shapes[] = {
    {6144, 4096},  {4096, 4096},  {28672, 4096}, {4096, 14336}, {10240, 8192}, {8192, 8192},  {57344, 8192},
    {8192, 28672}, {1280, 8192},  {8192, 1024},  {7168, 8192},  {8192, 3584},  {4608, 3584},  {3584, 3584},
    {37888, 3584}, {3584, 18944}, {10240, 5120}, {5120, 8192},  {51200, 5120}, {5120, 25600}, {768, 1536},
    {1792, 1792},  {2304, 6912},  {2816, 2304},  {12800, 1664}, {21504, 2816}, {6656, 11264}};
/// With few tokens, the best tactic changes most from shape to shape, and times are cheapest. These are made
/// up.
constexpr Shape more_shapes[] = {{1536, 7168},  {2432, 3072},  {3328, 12288}, {4864, 4864},  {5888, 2048},
                                 {7424, 4608},  {8448, 6144},  {9216, 3072},  {11264, 4096}, {14336, 2560},
                                 {17408, 5120}, {24576, 1536}, {31744, 3072}, {34816, 4608}, {40960, 2048},
                                 {45056, 4096}, {61440, 2560}, {4352, 23552}};
constexpr std::int64_t few_tokens[] = {1, 4, 8, 12, 16, 24, 32, 40, 48, 64};
constexpr std::int64_t many_tokens[] = {80, 104, 128, 160, 224, 256, 320, 416, 512, 768, 1152, 2304};

/// Long calls would take most of the time, and have fewer tactics that come close.
constexpr std::chrono::milliseconds most_problem_time{60};
constexpr std::size_t fewest_tactics = 8;
constexpr double series_us = 400;

class Recorder {
 public:
  explicit Recorder(std::size_t tactics) : most_tactics_(tactics) {}

  void record(const Case& kind, Shape shape, const std::vector<std::int64_t>& counts) {
    const LayerSpec spec = kind.spec(shape.outputs, shape.inputs);
    const Linear layer(spec, device_, {.portable = kind.portable, .cache = TuningCache::in_memory()});
    const double shortest_us = 2 + static_cast<double>(spec.packed_size()) / gpu_.bytes_per_us;
    const detail::ColdCopies packed(sample_weights(spec, device_), spec.activation_dtype,
                                    std::llround(4 * series_us / shortest_us));
    for (const std::int64_t tokens : counts) {
      problems_.push_back({{"case", kind.name},
                           {"n", shape.outputs},
                           {"k", shape.inputs},
                           {"m", tokens},
                           {"times", time_tactics(layer, packed, tokens)}});
    }
  }

  /// With a line for each problem, whose times are pairs of an index into "tactics" and microseconds.
  void save(const std::string& path) const {
    const detail::PackedLayout layout(cases().front().spec(4096, 4096));
    const auto kernels = load_kernels(gpu_, layout, target_of(gpu_, {}), detail::gpu::Family::linear);
    const ordered_json gpu{{"name", gpu_.name},
                           {"capability", gpu_.capability},
                           {"multiprocessors", gpu_.multiprocessors},
                           {"shared_bytes_per_multiprocessor", gpu_.shared_bytes_per_multiprocessor},
                           {"shared_bytes_per_block", gpu_.shared_bytes_per_block},
                           {"bytes_per_us", gpu_.bytes_per_us},
                           {"clusters_at_once", kernels.front().clusters_at_once}};
    std::ofstream file(path);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file << R"({"gpu":)" << gpu << ",\n"
         << R"("tactics":)" << ordered_json(names_) << ",\n"
         << R"("problems":[)";
    for (const ordered_json& problem : problems_)
      file << (&problem == problems_.data() ? "\n" : ",\n") << problem;
    file << "]}\n" << std::flush;
  }

 private:
  ordered_json time_tactics(const Linear& layer, const detail::ColdCopies& packed, std::int64_t tokens) {
    const LayerSpec& spec = layer.spec();
    const Matrix x(x_.data(), spec.activation_dtype, {tokens, spec.inputs}, device_);
    const Matrix y(y_.data(), spec.activation_dtype, {tokens, spec.outputs}, device_);
    fill_random(x, 1, 1);
    const detail::Backend& backend = detail::backend_of(device_);
    backend.memory().synchronize(nullptr);
    const auto time_us = [&](const Tactic& tactic, std::int64_t calls) {
      const Linear held = layer.with_tactic(tactic);
      const auto call = [&](std::int64_t /*index*/, Stream stream) {
        held.with_buffer(packed[next_copy_++]).settled().forward(x, y, workspace_.bytes(), stream);
      };
      return backend.timer().time_us(call, calls, detail::Effort::quick);
    };

    const std::vector<Tactic> tactics = layer.tactics(tokens);
    // Every tactic gets as many calls, so that what a series costs to start weighs the same.
    const std::int64_t calls = 2 + std::llround(series_us / time_us(tactics.front(), 4));
    const auto deadline = std::chrono::steady_clock::now() + most_problem_time;
    ordered_json times = ordered_json::array();
    for (const Tactic& tactic : tactics) {
      const bool is_late = times.size() >= fewest_tactics && std::chrono::steady_clock::now() > deadline;
      if ((is_late || times.size() >= most_tactics_) && !uses_cublas(tactic.name())) continue;
      times.push_back({index_of(tactic.name()), std::round(100 * time_us(tactic, calls)) / 100});
    }
    return times;
  }

  std::ptrdiff_t index_of(const std::string& name) {
    if (std::ranges::count(names_, name) == 0) names_.push_back(name);
    return std::ranges::find(names_, name) - names_.begin();
  }

  Device device_ = Device::cuda(0);
  detail::gpu::GpuProperties gpu_ = detail::gpu::GpuProperties::of(0);
  Buffer x_{std::size_t{1} << 28, device_};
  Buffer y_{std::size_t{1} << 29, device_};
  Buffer workspace_{std::size_t{1} << 30, device_};
  std::size_t most_tactics_;
  std::int64_t next_copy_ = 0;
  std::vector<std::string> names_;
  std::vector<ordered_json> problems_;
};

void record_all(const std::vector<std::string>& arguments) {
  Recorder recorder(arguments.size() > 1 ? std::stoul(arguments[1]) : 16);
  const int thinning = arguments.size() > 2 ? std::stoi(arguments[2]) : 1;
  const auto wanted = std::span(arguments).subspan(std::min<std::size_t>(arguments.size(), 3));
  const auto record = [&](std::span<const Shape> layers, std::span<const std::int64_t> token_counts) {
    for (const Case& kind : cases()) {
      if (!wanted.empty() && std::ranges::count(wanted, kind.name) == 0) continue;
      std::cerr << kind.name << "\n";
      int offset = 0;
      for (const Shape shape : layers) {
        std::vector<std::int64_t> counts;
        int index = offset++;
        for (const std::int64_t tokens : token_counts) {
          if (index++ % (kind.thinning * thinning) == 0) counts.push_back(tokens);
        }
        if (!counts.empty()) recorder.record(kind, shape, counts);
      }
      recorder.save(arguments.at(0));
    }
  };
  // Many tokens come last. They draw so much power that the GPU lowers its clock, and it stays low for a
  // while.
  record(shapes, few_tokens);
  record(more_shapes, few_tokens);
  record(shapes, many_tokens);
}

}  // namespace
}  // namespace garfish::costs

int main(int count, char** arguments) try {
  garfish::costs::record_all({arguments + 1, arguments + count});
} catch (const std::exception& error) {
  std::cerr << "record_times: " << error.what() << "\n";
  return 1;
}
