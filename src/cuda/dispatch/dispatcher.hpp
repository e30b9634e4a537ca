#pragma once

#include "backend/dispatcher.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {

class GpuDispatcher final : public Dispatcher {
 public:
  /// `gpu` outlives it.
  explicit GpuDispatcher(const GpuProperties& gpu) : gpu_(gpu) {}

  void prepare() const override;
  void choose(const Choosing& job, Stream stream) const override;
  void sort(const Sorting& job, bool dependent, Stream stream) const override;
  void pass_over_rows(const RoutedPass& job, bool dependent, Stream stream) const override;
  void combine(const Combining& job, const Exchange* exchange, bool dependent, Stream stream) const override;

 private:
  const GpuProperties& gpu_;
};

}  // namespace garfish::detail::gpu
