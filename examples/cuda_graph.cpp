// What an engine does: it owns all device memory, has Garfish pack its weights into a buffer of its own, and
// replays the layer in a CUDA graph.

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <garfish/garfish.hpp>
#include <iostream>
#include <memory>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

namespace {

using garfish::DType;

constexpr int tokens = 3;
constexpr int outputs = 256;
constexpr int inputs = 1024;
constexpr int group_size = 128;
constexpr int groups = inputs / group_size;
constexpr int replays = 10;
constexpr int exit_skipped = 77;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<std::byte> allocate(std::size_t size) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, size));
  return {static_cast<std::byte*>(memory), cudaFree};
}

template <class Element>
void upload(void* to, const std::vector<Element>& from, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from.data(), from.size() * sizeof(Element), cudaMemcpyHostToDevice, stream));
}

/// Small whole numbers keep every sum exact, so that the only rounding is the last, to bf16.
template <class Element>
std::vector<Element> random_integers(int count, int least, int greatest) {
  static std::mt19937 engine(1);
  std::uniform_int_distribution<int> distribution(least, greatest);
  std::vector<Element> values(count);
  for (Element& value : values) value = static_cast<Element>(distribution(engine));
  return values;
}

struct HostLayer {
  std::vector<std::int8_t> codes = random_integers<std::int8_t>(outputs * inputs, -32, 32);
  std::vector<float> scales = random_integers<float>(outputs * groups, 1, 4);

  [[nodiscard]] bool gives(const std::vector<nv_bfloat16>& x, const std::vector<nv_bfloat16>& y) const {
    for (int m = 0; m < tokens; ++m) {
      for (int n = 0; n < outputs; ++n) {
        float sum = 0;
        for (int k = 0; k < inputs; ++k) {
          const float weight =
              static_cast<float>(codes[n * inputs + k]) * scales[n * groups + k / group_size];
          sum += __bfloat162float(x[m * inputs + k]) * weight;
        }
        if (__float2bfloat16(sum) != y[m * outputs + n]) return false;
      }
    }
    return true;
  }
};

/// Packs the weights into `packed`, after which the engine's own copy of them can go.
garfish::Linear make_layer(const HostLayer& host, garfish::Device gpu, cudaStream_t stream,
                           std::shared_ptr<std::byte>& packed) {
  const auto codes = allocate(host.codes.size());
  const auto scales = allocate(host.scales.size() * sizeof(float));
  upload(codes.get(), host.codes, stream);
  upload(scales.get(), host.scales, stream);

  garfish::Weights weights;
  weights.scheme = {.weight_type = garfish::WeightType::int8, .group_size = group_size};
  weights.codes = {codes.get(), DType::int8, {outputs, inputs}, gpu};
  weights.scales = {scales.get(), DType::f32, {outputs, groups}, gpu};

  const auto spec = garfish::LayerSpec::of(weights, DType::bf16);
  packed = allocate(spec.packed_size());
  const std::span bytes(packed.get(), spec.packed_size());
  garfish::pack(weights, DType::bf16, bytes, gpu, stream);
  check(cudaStreamSynchronize(stream));
  // Packing has finished, so the layer may load weights while the kernel before it is still running.
  return garfish::Linear(spec, bytes, gpu).settled();
}

bool replays_correctly(garfish::Device gpu, cudaStream_t stream) {
  const HostLayer host;
  std::shared_ptr<std::byte> packed;
  const garfish::Linear layer = make_layer(host, gpu, stream, packed);

  const std::size_t workspace_size = layer.workspace_size(tokens);
  const auto workspace = allocate(workspace_size);
  const auto x = allocate(sizeof(nv_bfloat16) * tokens * inputs);
  const auto y = allocate(sizeof(nv_bfloat16) * tokens * outputs);

  // Even the first call can be captured: it allocates nothing and waits for nothing.
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  layer.forward({x.get(), DType::bf16, {tokens, inputs}, gpu}, {y.get(), DType::bf16, {tokens, outputs}, gpu},
                {workspace.get(), workspace_size}, stream);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph, 0));

  bool correct = true;
  for (int replay = 0; replay < replays && correct; ++replay) {
    const auto host_x = random_integers<nv_bfloat16>(tokens * inputs, -4, 4);
    std::vector<nv_bfloat16> host_y(tokens * outputs);
    upload(x.get(), host_x, stream);
    check(cudaGraphLaunch(executable, stream));
    check(cudaMemcpyAsync(host_y.data(), y.get(), host_y.size() * sizeof(nv_bfloat16), cudaMemcpyDeviceToHost,
                          stream));
    check(cudaStreamSynchronize(stream));
    correct = host.gives(host_x, host_y);
  }
  check(cudaGraphExecDestroy(executable));
  check(cudaGraphDestroy(graph));
  return correct;
}

}  // namespace

int main() try {
  const auto gpu = garfish::Device::preferred();
  if (!gpu.is_cuda()) {
    std::cout << "skipped: Garfish finds no GPU that it can use\n";
    return exit_skipped;
  }
  cudaStream_t stream = nullptr;
  check(cudaSetDevice(gpu.index()));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const bool correct = replays_correctly(gpu, stream);
  check(cudaStreamDestroy(stream));
  std::cout << gpu.description() << (correct ? ": every replay is exact\n" : ": a replay is wrong\n");
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return EXIT_FAILURE;
}
