// Usage: calls_in_context
// What a W4A16 call costs in an engine, with the tactics of the default tuning cache:
//  - Llama-3-8B's four layers in turn, each followed by an ordinary small kernel that makes the next one's
//    input. The last layer's output is checked.
//  - The host's time for `forward`, beside that for launching an empty kernel in the same way.

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "core/errors.hpp"
#include "cuda/launch.hpp"
#include "cuda/runtime.hpp"
#include "devices/backends.hpp"
#include "diagnostics/output_check.hpp"
#include "garfish/garfish.hpp"

namespace garfish::detail {
namespace {

constexpr std::array<std::array<int, 2>, 4> shapes{
    {{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}}};
/// As many as the model has, so that L2 keeps no more of their weights than it would there.
constexpr int blocks = 32;

/// Stands for a norm or an activation: takes the first columns of y, and keeps their size steady.
__global__ void squash(const BFloat16* y, int outputs, BFloat16* x, int inputs) {
  const unsigned column = blockIdx.x * blockDim.x + threadIdx.x;
  x[blockIdx.y * inputs + column] = BFloat16::from(2 * tanhf(y[blockIdx.y * outputs + column].to_float()));
}

__global__ void do_nothing() {}

Weights layer_weights(const Scheme& scheme, std::size_t index) {
  return sample_weights({scheme, shapes[index][0], shapes[index][1]}, Device::cuda());
}

class Sequence {
 public:
  Sequence(const Scheme& scheme, const LinearOptions& options) {
    for (std::size_t index = 0; index < shapes.size(); ++index)
      weights_[index] = layer_weights(scheme, index);
    for (std::size_t index = 0; index < blocks * shapes.size(); ++index)
      layers_.emplace_back(weights_[index % shapes.size()], DType::bf16, Device::cuda(), options);
  }

  /// Microseconds for a block, or for just its small kernels.
  [[nodiscard]] double time_us(int tokens, bool multiplies = true) const {
    const Device device = Device::cuda();
    const std::size_t bytes = std::size_t{2} * tokens * 28672;
    const std::array inputs{Buffer(bytes, device), Buffer(bytes, device)};
    const Buffer outputs(bytes, device);
    std::size_t workspace_size = 0;
    for (const Linear& layer : layers_)
      workspace_size = std::max(workspace_size, layer.workspace_size(tokens));
    const Buffer workspace(workspace_size, device);
    const auto matrix = [&](const Buffer& buffer, int columns) {
      return Matrix(buffer.data(), DType::bf16, {tokens, columns}, device);
    };
    fill_random(matrix(inputs[0], shapes[0][1]), 1, 1);
    synchronize(device);

    const auto call = [&](std::int64_t index, Stream stream) {
      const auto [n, k] = shapes[index % shapes.size()];
      const int next_k = shapes[(index + 1) % shapes.size()][1];
      if (multiplies)
        layers_[index % layers_.size()].forward(matrix(inputs[index % 2], k), matrix(outputs, n),
                                                workspace.bytes(), stream);
      squash<<<dim3(next_k / 1024, tokens), 1024, 0, stream>>>(
          reinterpret_cast<const BFloat16*>(outputs.data()), n,
          reinterpret_cast<BFloat16*>(inputs[(index + 1) % 2].data()), next_k);
    };
    std::this_thread::sleep_for(std::chrono::milliseconds(80));
    const double us = backend_of(device).timer().time_us(call, std::ssize(layers_), Effort::thorough);
    const OutputCheck check(weights_.back(), matrix(inputs[1], shapes.back()[1]), 1, std::int64_t{1} << 28);
    if (multiplies && !check(matrix(outputs, shapes.back()[0])).passed)
      fail(ErrorCode::internal, "the output for ", tokens, " rows is wrong");
    return us * shapes.size();
  }

 private:
  std::array<Weights, shapes.size()> weights_;
  std::vector<Linear> layers_;
};

void time_sequences() {
  const Sequence chained({}, {});
  const Sequence plain({}, {.dependent_launch = false});
  const Sequence cublas(Scheme::parse("bf16"), {.portable = true, .cache = TuningCache::in_memory()});
  std::printf("%5s %9s %9s %9s %15s\n", "M", "chained", "plain", "cuBLASLt", "small kernels");
  for (const int tokens : {1, 8, 16, 64, 256}) {
    std::printf("%5d %9.1f %9.1f %9.1f %15.1f\n", tokens, chained.time_us(tokens), plain.time_us(tokens),
                cublas.time_us(tokens), plain.time_us(tokens, false));
  }
}

/// The median over bursts that are too short to fill the stream's queue.
double host_us(const std::function<void()>& enqueue, Stream stream) {
  constexpr int burst = 100;
  std::array<double, 101> times{};
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < burst; ++call) enqueue();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / burst;
    synchronize(Device::cuda(), stream);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void time_host() {
  const gpu::OwnedStream stream = gpu::make_stream();
  const Weights weights = layer_weights({}, 1);
  const Linear layer(weights, DType::bf16, Device::cuda());
  const gpu::Launch launch{.grid = dim3(1), .threads = 32, .dependent = true, .stream = stream.get()};
  const auto empty_launch = [&] {
    gpu::launch_kernel(reinterpret_cast<const void*>(&do_nothing), launch, nullptr);
  };
  std::printf("%5s %9s %13s\n", "M", "forward", "empty launch");
  for (const int tokens : {1, 16, 256}) {
    const Trial trial(weights, DType::bf16, Device::cuda(), tokens);
    const double us = host_us([&] { layer.forward(trial.x(), trial.y(), {}, stream.get()); }, stream.get());
    if (!trial.judge().passed) fail(ErrorCode::internal, "the output for ", tokens, " rows is wrong");
    std::printf("%5d %9.2f %13.2f\n", tokens, us, host_us(empty_launch, stream.get()));
  }
}

}  // namespace
}  // namespace garfish::detail

int main() try {
  garfish::detail::time_sequences();
  garfish::detail::time_host();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
