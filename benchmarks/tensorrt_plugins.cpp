// Times the plugins through libgarfish_tensorrt.so against Linear::forward, on the linear layers of a
// Llama-3-8B block with 4-bit weights. All are untuned, so that they run the same kernels.
//
// Usage: tensorrt_plugins [DIVISOR], where a divisor of 2, 4, 8, 16 or 32 shrinks every layer's sides.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "garfish/diagnostics.hpp"
#include "tensorrt/driver.hpp"
#include "tensorrt/shell_driver.hpp"

namespace garfish::tensorrt::testing {
namespace {

constexpr DType dtype = DType::bf16;
constexpr std::int64_t most_tokens = 256;

/// One layer, in each of the ways to run it.
class Layer {
 public:
  static constexpr std::array ways{"forward", "GarfishLinear", "constant", "repacking"};

  Layer(std::int64_t outputs, std::int64_t inputs, Device device)
      : weights_(sample_weights({{}, outputs, inputs}, device).to(Device::cpu())),
        linear_(weights_, dtype, device, {.cache = TuningCache::in_memory()}),
        workspace_(linear_.workspace_size(most_tokens), device),
        x_memory_(size_of(dtype, most_tokens * inputs), device),
        y_memory_(size_of(dtype, most_tokens * outputs), device),
        x_(x_memory_.data(), dtype, {most_tokens, inputs}, device),
        y_(y_memory_.data(), dtype, {most_tokens, outputs}, device) {
    fill_random(x_, 1, 1);
    const Node groupwise = groupwise_node(weights_, dtype, device, 3);
    nodes_ = {linear_node(weights_, dtype, device), Node(groupwise).set("constant_weights", 1), groupwise};
    for (const Node& node : nodes_) contexts_.emplace_back(node, build(node, {most_tokens}));
  }

  /// Also checks that every way gives the same bits.
  void set_tokens(std::int64_t tokens) {
    x_.rows = y_.rows = tokens;
    for (Context& context : contexts_) context.bind(x_, y_);
    std::vector<std::byte> first;
    for (std::size_t way = 0; way < ways.size(); ++way) {
      fill_random(y_, 1, way);
      enqueue(way, nullptr);
      std::vector<std::byte> bytes(size_of(dtype, tokens * y_.columns));
      copy(bytes.data(), Device::cpu(), y_.data, y_.device, bytes.size());
      if (way == 0) first = bytes;
      require(bytes == first, ways.at(way), " gives another result than forward");
    }
  }

  void enqueue(std::size_t way, Stream stream) {
    if (way == 0) {
      linear_.forward(x_, y_, workspace_.bytes(), stream);
    } else {
      contexts_[way - 1].enqueue(stream);
    }
  }

 private:
  Weights weights_;
  Linear linear_;
  Buffer workspace_;
  Buffer x_memory_;
  Buffer y_memory_;
  Matrix x_;
  Matrix y_;
  std::vector<Node> nodes_;
  std::deque<Context> contexts_;
};

/// Prints the median time of each way, taking them in turns. L2 keeps a part of the block's weights, for all
/// alike.
void compare(std::deque<Layer>& block, Device device, Stream stream, bool in_graph) {
  constexpr int blocks = 20;
  constexpr int rounds = 15;
  const auto enqueue = [&](std::size_t way) {
    for (int repeat = 0; repeat < blocks; ++repeat) {
      for (Layer& layer : block) layer.enqueue(way, stream);
    }
  };
  std::vector<Graph> graphs;
  for (std::size_t way = 0; in_graph && way < Layer::ways.size(); ++way)
    graphs.push_back(capture(stream, [&] { enqueue(way); }));

  std::array<std::vector<double>, Layer::ways.size()> times;
  const auto time = [&](std::size_t way) {
    const auto start = std::chrono::steady_clock::now();
    in_graph ? check(cudaGraphLaunch(graphs[way].get(), stream)) : enqueue(way);
    synchronize(device, stream);
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
    times.at(way).push_back(elapsed.count() / blocks);
  };
  // Repacking is far slower, and would leave the GPU in another state for whichever way came next.
  const std::size_t repacking = times.size() - 1;
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t turn = 0; turn < repacking; ++turn) time((round + turn) % repacking);
  }
  for (int round = 0; round < 3; ++round) time(repacking);

  for (std::vector<double>& each : times) std::ranges::sort(each);
  for (const std::vector<double>& each : times) {
    const double median = each[each.size() / 2];
    std::printf(" %9.1f (%5.3f)", median, median / times[0][rounds / 2]);
  }
  std::printf("\n");
}

void run(std::int64_t divisor) {
  require(divisor > 0 && 32 % divisor == 0, "the divisor must be 1, 2, 4, 8, 16 or 32");
  const Device device = Device::preferred();
  require(can_drive(device), "the plugins take a GPU that Garfish cannot use");
  const OwnedStream stream = device.is_cuda() ? make_stream() : OwnedStream(nullptr, cudaStreamDestroy);
  std::deque<Layer> block;
  for (const auto& [outputs, inputs] : {std::pair{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}})
    block.emplace_back(outputs / divisor, (inputs / divisor + 127) / 128 * 128, device);

  std::printf("%s: us for a block, and over forward's\n%11s", device.description().c_str(), "");
  for (const char* way : Layer::ways) std::printf(" %17s", way);
  std::printf("\n");
  for (const std::int64_t tokens : {std::int64_t{1}, std::int64_t{16}, most_tokens}) {
    for (Layer& layer : block) layer.set_tokens(tokens);
    for (const bool in_graph : {false, true}) {
      if (in_graph && !device.is_cuda()) continue;
      std::printf("M=%-3d %s", static_cast<int>(tokens), in_graph ? "graph" : "calls");
      compare(block, device, stream.get(), in_graph);
    }
  }
}

}  // namespace
}  // namespace garfish::tensorrt::testing

int main(int count, char** arguments) try {
  garfish::tensorrt::testing::run(count > 1 ? std::strtol(arguments[1], nullptr, 10) : 1);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return EXIT_FAILURE;
}
