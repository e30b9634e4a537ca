// The names of devices. What needs a back end is in src/devices/.

#include "garfish/device.hpp"

#include <charconv>

#include "core/errors.hpp"

namespace garfish {

Device Device::cuda(int index) {
  detail::require(index >= 0, "the GPU index ", index, " is negative");
  Device device;
  device.cuda_index_ = index;
  return device;
}

Device Device::parse(std::string_view name) {
  constexpr std::string_view prefix = "cuda:";
  if (name == "cpu") return cpu();
  if (name == "cuda") return cuda();
  if (name.starts_with(prefix)) {
    int index = 0;
    const auto [end, error] = std::from_chars(name.begin() + prefix.size(), name.end(), index);
    if (error == std::errc{} && end == name.end()) return cuda(index);
  }
  detail::fail(ErrorCode::invalid_argument, "unknown device ", detail::quoted(name),
               "; use cpu, cuda or cuda:INDEX");
}

std::string Device::name() const {
  return is_cuda() ? detail::concat("cuda:", cuda_index_) : "cpu";
}

}  // namespace garfish
