// Usage: checkpoint_loading [DEVICE [BLOCKS [FOLDER]]]
// Writes a GPTQ checkpoint with the shapes of Llama 3 8B, or with fewer blocks than its 32, and times opening
// it from the page cache and making every layer on a device. It is kept if FOLDER, a new one, is named.

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <exception>
#include <fstream>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/names.hpp"
#include "checkpoint/safetensors_writer.hpp"
#include "core/random.hpp"
#include "garfish/garfish.hpp"

namespace garfish::detail {
namespace {

struct Projection {
  const char* name;
  std::int64_t outputs;
  std::int64_t inputs;
};

constexpr std::array projections{
    Projection{"self_attn.q_proj", 4096, 4096}, Projection{"self_attn.k_proj", 1024, 4096},
    Projection{"self_attn.v_proj", 1024, 4096}, Projection{"self_attn.o_proj", 4096, 4096},
    Projection{"mlp.gate_proj", 14336, 4096},   Projection{"mlp.up_proj", 14336, 4096},
    Projection{"mlp.down_proj", 4096, 14336}};
constexpr std::int64_t group_size = 128;
constexpr std::int64_t vocabulary_per_block = 128256 / 32;  // So that a shorter model has a smaller head.

std::vector<TensorHeader> list_tensors(int blocks) {
  std::vector<TensorHeader> tensors{{"lm_head.weight", "F16", {vocabulary_per_block * blocks, 4096}}};
  for (int block = 0; block < blocks; ++block) {
    for (const auto& [projection, outputs, inputs] : projections) {
      const std::string layer = concat("model.layers.", block, ".", projection);
      tensors.push_back({layer + ".qweight", "I32", {inputs / 8, outputs}});
      tensors.push_back({layer + ".qzeros", "I32", {inputs / group_size, outputs / 8}});
      tensors.push_back({layer + ".scales", "F16", {inputs / group_size, outputs}});
      tensors.push_back({layer + ".g_idx", "I32", {inputs}});
    }
  }
  return tensors;
}

std::vector<std::uint32_t> make_words(const TensorHeader& tensor) {
  std::vector<std::uint32_t> words(tensor.byte_count() / 4, 0x77777777);  // Symmetric, in version 1.
  if (tensor.name.ends_with("qzeros")) return words;
  const bool is_order = tensor.name.ends_with("g_idx");
  const bool is_float = tensor.type == "F16";
  for (std::int64_t index = 0; index < std::ssize(words); ++index) {
    const auto bits = static_cast<std::uint32_t>(is_order ? index / group_size : random_bits(1, index));
    words[index] = is_float ? (bits & 0x07FF07FF) | 0x18001800 : bits;  // Floats are from 2^-9 to 2^-7.
  }
  return words;
}

void write_checkpoint(const Path& folder, int blocks) {
  std::ofstream(folder / "config.json") << R"({"model_type": "llama", "quantization_config":
      {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true}})";
  const std::vector<TensorHeader> tensors = list_tensors(blocks);
  const File file = File::unnamed(folder, "the weights");
  SafetensorsWriter writer(file, tensors);
  std::map<std::string, std::vector<std::uint32_t>> words_by_kind;
  for (const TensorHeader& tensor : tensors) {
    std::vector<std::uint32_t>& words =
        words_by_kind[concat(last_part(tensor.name), to_string(tensor.shape))];
    if (words.empty()) words = make_words(tensor);
    writer.write(tensor.name, std::as_bytes(std::span(words)));
  }
  file.name_as(folder / "model.safetensors");
}

/// Adds up the time of each step, and prints them in the order in which they first came.
class Stopwatch {
 public:
  void lap(const std::string& step) {
    const Clock::time_point now = Clock::now();
    if (!seconds_.contains(step)) steps_.push_back(step);
    seconds_[step] += std::chrono::duration<double>(now - last_).count();
    last_ = now;
  }

  void print(const std::string& title) const {
    double total = 0;
    for (const auto& [step, seconds] : seconds_) total += seconds;
    std::printf("%-50s %7.3f s\n", title.c_str(), total);
    for (const std::string& step : steps_) std::printf("  %-48s %7.3f s\n", step.c_str(), seconds_.at(step));
    std::fflush(stdout);
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point last_ = Clock::now();
  std::vector<std::string> steps_;
  std::map<std::string, double> seconds_;
};

/// What a program would do. The last quantized layer is then checked against the reference.
void load_plainly(const Path& folder, Device device) {
  Stopwatch watch;
  synchronize(device);
  watch.lap("starting the device");
  const Checkpoint checkpoint = Checkpoint::open(folder);
  watch.lap("Checkpoint::open");
  std::vector<Linear> layers;
  layers.emplace_back(checkpoint.weights("lm_head"), DType::f16, device);
  watch.lap("the dense head");
  for (const std::string& name : checkpoint.layers()) {
    const Weights weights = checkpoint.weights(name);
    watch.lap("Checkpoint::weights");
    layers.emplace_back(weights, DType::f16, device);
    watch.lap("Linear");
  }
  watch.print(concat("Loading ", layers.size(), " layers"));
  require(verify(layers.back(), checkpoint.weights(checkpoint.layers().back()), 1).passed,
          "a layer missed the reference");
}

void load_in_steps(const Path& folder, Device device) {
  const Checkpoint checkpoint = Checkpoint::open(folder);
  std::vector<Buffer> buffers;
  Stopwatch watch;
  for (const std::string& name : checkpoint.layers()) {
    Weights weights = checkpoint.weights(name);
    watch.lap("Checkpoint::weights");
    weights = weights.to(device);
    watch.lap("copying to the device");
    const LayerSpec spec = LayerSpec::of(weights, DType::f16);
    const Buffer& packed = buffers.emplace_back(spec.packed_size(), device);
    watch.lap("allocating");
    pack(weights, DType::f16, packed.bytes(), device);
    synchronize(device);
    watch.lap("packing");
    const Linear layer(spec, packed.bytes(), device);
    watch.lap("choosing tactics");
    weights = {};
    watch.lap("freeing");
  }
  watch.print("The quantized layers again, in finer steps");
}

void load_on_threads(const Path& folder, Device device, std::size_t threads) {
  Stopwatch watch;
  const Checkpoint checkpoint = Checkpoint::open(folder);
  std::vector<std::future<std::vector<Linear>>> shares;
  shares.reserve(threads);
  for (std::size_t first = 0; first < threads; ++first) {
    shares.push_back(std::async(std::launch::async, [&, first] {
      std::vector<Linear> layers;
      for (std::size_t index = first; index < checkpoint.layers().size(); index += threads)
        layers.emplace_back(checkpoint.weights(checkpoint.layers()[index]), DType::f16, device);
      return layers;
    }));
  }
  std::vector<std::vector<Linear>> layers;
  layers.reserve(threads);
  for (auto& share : shares) layers.push_back(share.get());
  watch.lap(concat("from ", threads, " threads at once"));
  watch.print("The quantized layers again");
}

void report(const std::vector<std::string>& arguments, const Path& folder) {
  const int blocks = arguments.size() > 1 ? std::stoi(arguments[1]) : 32;
  require(arguments.size() <= 3 && blocks >= 1, "usage: checkpoint_loading [DEVICE [BLOCKS [FOLDER]]]");
  write_checkpoint(folder, blocks);
  std::puts(
      concat(file_size(folder / "model.safetensors") / 1'000'000, " MB; ", cpu_threads(), " CPU threads")
          .c_str());
  const Device device = arguments.empty() ? Device::preferred() : Device::parse(arguments[0]);
  load_plainly(folder, device);
  load_in_steps(folder, device);
  load_on_threads(folder, device, 4);
  std::puts(device.description().c_str());
}

}  // namespace
}  // namespace garfish::detail

int main(int argc, char** argv) {
  namespace files = std::filesystem;
  const bool is_kept = argc > 3;
  files::path made;
  int status = 0;
  try {
    const files::path folder =
        is_kept ? argv[3] : files::temp_directory_path() / ("garfish-loading-" + std::to_string(getpid()));
    garfish::detail::require(create_directory(folder), garfish::detail::shown(folder), " exists already");
    made = folder;
    garfish::detail::report({argv + 1, argv + argc}, folder);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "checkpoint_loading: %s\n", error.what());
    status = 1;
  }
  if (std::error_code ignored; !is_kept && !made.empty()) remove_all(made, ignored);
  return status;
}
