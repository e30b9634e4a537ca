#include "streams.hpp"

#include <gtest/gtest.h>

#include <cstring>

namespace garfish::testing {

using detail::gpu::check;

Graph::Graph(const std::function<void(Stream)>& enqueue) {
  const detail::gpu::OwnedStream stream = detail::gpu::make_stream();
  // The strictest mode: it fails on any allocation or wait.
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), "start capturing");
  enqueue(stream.get());
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(stream.get(), &captured), "finish capturing");
  const detail::gpu::Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, captured), "instantiate a graph");
  executable_.reset(executable);
}

void Graph::launch(Stream stream) const {
  check(cudaGraphLaunch(executable_.get(), stream), "launch a graph");
}

void MemoryLoad::add() const {
  for (int round = 0; round < 6; ++round) {
    check(cudaMemcpyAsync(memory_.data(), memory_.data() + half, half, cudaMemcpyDefault, stream_.get()),
          "copy");
  }
}

#define GARFISH_CALL_DRIVER(function, ...) \
  EXPECT_EQ(GARFISH_DRIVER_FUNCTION(function)(__VA_ARGS__), CUDA_SUCCESS)

Partition::Partition(unsigned multiprocessors) {
  CUdevResource whole{};
  CUdevResource part{};
  CUdevResourceDesc description = nullptr;
  unsigned parts = 1;
  check(cudaSetDevice(0), "start the GPU");
  GARFISH_CALL_DRIVER(cuDeviceGetDevResource, 0, &whole, CU_DEV_RESOURCE_TYPE_SM);
  GARFISH_CALL_DRIVER(cuDevSmResourceSplitByCount, &part, &parts, &whole, nullptr, 0, multiprocessors);
  GARFISH_CALL_DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
  GARFISH_CALL_DRIVER(cuGreenCtxCreate, &context_, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
}

Partition::~Partition() {
  GARFISH_CALL_DRIVER(cuGreenCtxDestroy, context_);
}

detail::gpu::OwnedStream Partition::make_stream() const {
  CUstream stream = nullptr;
  GARFISH_CALL_DRIVER(cuGreenCtxStreamCreate, &stream, context_, CU_STREAM_NON_BLOCKING, 0);
  return detail::gpu::OwnedStream(stream);
}

Matrix row_block(const Tensor& tensor, std::int64_t index, std::int64_t count) {
  Matrix block = tensor.view();
  block.data = tensor.buffer().data() + index * count * block.row_stride * bit_width(block.dtype) / 8;
  block.rows = count;
  return block;
}

bool repeats(const Buffer& buffer, std::int64_t count) {
  const std::vector<std::byte> bytes = bytes_of(buffer);
  const std::size_t period = bytes.size() / count;
  return std::memcmp(bytes.data(), bytes.data() + period, bytes.size() - period) == 0;
}

}  // namespace garfish::testing
