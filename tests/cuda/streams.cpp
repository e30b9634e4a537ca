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
  check(cudaGraphGetNodes(captured, nullptr, &nodes_), "count a graph's nodes");
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, captured), "instantiate a graph");
  executable_.reset(executable);
  check(cudaGraphUpload(executable, stream.get()), "upload a graph");
  check(cudaStreamSynchronize(stream.get()), "upload a graph");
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

MappedPage::MappedPage(Device device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.index()};
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle memory = 0;
  GARFISH_CALL_DRIVER(cuMemCreate, &memory, size, &properties, 0);
  GARFISH_CALL_DRIVER(cuMemAddressReserve, &address_, size, 0, 0, 0);
  GARFISH_CALL_DRIVER(cuMemMap, address_, size, 0, memory, 0);
  GARFISH_CALL_DRIVER(cuMemRelease, memory);
  GARFISH_CALL_DRIVER(cuMemSetAccess, address_, size, &access, 1);
}

MappedPage::~MappedPage() {
  GARFISH_CALL_DRIVER(cuMemUnmap, address_, size);
  GARFISH_CALL_DRIVER(cuMemAddressFree, address_, size);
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
