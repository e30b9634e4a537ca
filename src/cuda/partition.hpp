#pragma once

#include <memory>
#include <vector>

#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

/// Some of a GPU's multiprocessors, as a green context.
class Partition {
 public:
  /// So many partitions that have no multiprocessor in common, and are as large as the GPU allows.
  static std::vector<std::shared_ptr<const Partition>> divide(int device, int count);

  Partition(int device, CUdevResource resource);
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;
  ~Partition();

  /// Makes it this thread's context. The thread's streams, layers and communicators then keep to it.
  void enter() const;
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }

 private:
  decltype(&cuGreenCtxDestroy) destroy_ = GARFISH_DRIVER_FUNCTION(cuGreenCtxDestroy);
  CUgreenCtx context_ = nullptr;
  int multiprocessors_;
};

}  // namespace garfish::detail::gpu
