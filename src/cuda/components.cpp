#include <functional>

#include "core/errors.hpp"
#include "cuda/backend.hpp"
#include "cuda/cublas/library.hpp"
#include "cuda/runtime.hpp"
#include "cuda/shared_library.hpp"

namespace garfish::detail::gpu {
namespace {

Component probe(std::string name, const std::function<std::string()>& describe) {
  try {
    return {name, true, describe()};
  } catch (const Error& error) {
    return {std::move(name), false, error.what()};
  }
}

std::string cuda_version(int version) {
  return concat("CUDA ", version / 1000, ".", version % 1000 / 10);
}

std::string three_part_version(std::size_t version) {
  return concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

std::string describe_driver() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version < CUDART_VERSION) device_count();
  return concat("supports ", cuda_version(version));
}

std::string describe_gpu(int index) {
  const GpuProperties gpu = GpuProperties::of(index);
  const char* kernels_beside_hopper = gpu.capability > 90 ? "TMA" : "portable";
  return concat(gpu.name, ", sm_", gpu.capability, ", ", gpu.multiprocessors, " multiprocessors, ",
                gpu.memory_bytes >> 20, " MiB, ", gpu.is_hopper() ? "Hopper" : kernels_beside_hopper,
                " kernels");
}

std::string describe_nccl() {
  int version = 0;
  SharedLibrary("libnccl.so.2").find<int(int*)>("ncclGetVersion")(&version);
  return three_part_version(static_cast<std::size_t>(version));
}

std::vector<Component> probe_gpus() {
  int count = 0;
  try {
    count = device_count();
  } catch (const Error& error) {
    return {{"GPU", false, error.what()}};
  }
  std::vector<Component> gpus;
  gpus.reserve(static_cast<std::size_t>(count));
  for (int index = 0; index < count; ++index) {
    gpus.push_back(probe(concat("GPU ", index), [index] { return describe_gpu(index); }));
  }
  return gpus;
}

}  // namespace

std::optional<int> first_usable_device() {
  int index = 0;
  for (const Component& gpu : probe_gpus()) {
    if (gpu.available) return index;
    ++index;
  }
  return std::nullopt;
}

std::vector<Component> components() {
  std::vector<Component> result{{"CUDA back end", true, concat("built with ", cuda_version(CUDART_VERSION))},
                                probe("CUDA driver", describe_driver)};
  for (Component& gpu : probe_gpus()) result.push_back(std::move(gpu));
  result.push_back(probe("cuBLASLt", [] { return three_part_version(cublas().version()); }));
  result.push_back(probe("NCCL", describe_nccl));
  return result;
}

}  // namespace garfish::detail::gpu
