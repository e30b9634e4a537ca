// Usage: host_time
// The host's time for a W4A16 `forward`, beside that for launching an empty kernel in the same way.

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <exception>
#include <functional>

#include "core/errors.hpp"
#include "cuda/launch.hpp"
#include "cuda/runtime.hpp"
#include "diagnostics/output_check.hpp"
#include "garfish/garfish.hpp"

namespace garfish::detail {
namespace {

__global__ void do_nothing() {}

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
  const Weights weights = sample_weights({{}, 4096, 4096}, Device::cuda());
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
  garfish::detail::time_host();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
