#include "cuda/partition.hpp"

#include "core/errors.hpp"

namespace garfish::detail::gpu {

std::vector<std::shared_ptr<const Partition>> Partition::divide(int device, int count) {
  constexpr unsigned granularity = 8;  // Hopper's, if a partition is to run clusters.
  const DeviceScope scope(device);
  CUdevResource whole{};
  check(GARFISH_DRIVER_FUNCTION(cuDeviceGetDevResource)(device, &whole, CU_DEV_RESOURCE_TYPE_SM),
        "query the GPU");
  const auto split = GARFISH_DRIVER_FUNCTION(cuDevSmResourceSplitByCount);
  std::vector<CUdevResource> parts(count);
  for (unsigned size = whole.sm.smCount / count / granularity * granularity; size > 0; size -= granularity) {
    auto made = static_cast<unsigned>(count);
    check(split(parts.data(), &made, &whole, nullptr, 0, size), "partition the GPU");
    if (made < parts.size()) continue;
    std::vector<std::shared_ptr<const Partition>> partitions;
    partitions.reserve(parts.size());
    for (const CUdevResource& part : parts) partitions.push_back(std::make_shared<Partition>(device, part));
    return partitions;
  }
  fail(ErrorCode::unavailable, "cuda:", device, " cannot be divided into ", count, " partitions");
}

Partition::Partition(int device, CUdevResource resource)
    : multiprocessors_(static_cast<int>(resource.sm.smCount)) {
  CUdevResourceDesc description = nullptr;
  check(GARFISH_DRIVER_FUNCTION(cuDevResourceGenerateDesc)(&description, &resource, 1),
        "describe a partition");
  check(
      GARFISH_DRIVER_FUNCTION(cuGreenCtxCreate)(&context_, description, device, CU_GREEN_CTX_DEFAULT_STREAM),
      "create a partition");
}

Partition::~Partition() {
  destroy_(context_);
}

void Partition::enter() const {
  CUcontext context = nullptr;
  check(GARFISH_DRIVER_FUNCTION(cuCtxFromGreenCtx)(&context, context_), "enter a partition");
  check(GARFISH_DRIVER_FUNCTION(cuCtxSetCurrent)(context), "enter a partition");
}

}  // namespace garfish::detail::gpu
