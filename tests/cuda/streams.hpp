#pragma once

#include <cuda.h>

#include <bit>
#include <functional>

#include "cuda/runtime.hpp"
#include "garfish/device.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {

/// Work that was captured from a stream.
class Graph {
 public:
  explicit Graph(const std::function<void(Stream)>& enqueue);
  void launch(Stream stream) const;
  [[nodiscard]] std::size_t nodes() const { return nodes_; }

 private:
  std::size_t nodes_ = 0;
  detail::gpu::Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

/// Keeps the GPU's memory busy from a stream of its own, which is what brings out a race in a pipeline.
class MemoryLoad {
 public:
  /// Adds about half a millisecond of copying.
  void add() const;

 private:
  static constexpr std::size_t half = std::size_t{128} << 20;
  Buffer memory_{2 * half, Device::cuda()};
  detail::gpu::OwnedStream stream_ = detail::gpu::make_stream();
};

/// Memory from the driver's virtual memory interface, and not from `cudaMalloc`.
class MappedPage {
 public:
  explicit MappedPage(Device device);
  MappedPage(const MappedPage&) = delete;
  MappedPage& operator=(const MappedPage&) = delete;
  ~MappedPage();

  [[nodiscard]] void* data() const { return std::bit_cast<void*>(address_); }

 private:
  static constexpr std::size_t size = std::size_t{2} << 20;
  CUdeviceptr address_ = 0;
};

/// Rows `index * count` to `(index + 1) * count` of a tensor.
Matrix row_block(const Tensor& tensor, std::int64_t index, std::int64_t count);

/// Whether a buffer is one sequence of bytes repeated `count` times.
bool repeats(const Buffer& buffer, std::int64_t count);

}  // namespace garfish::testing
