#include <span>

#include "communicators.hpp"
#include "garfish/tensorrt.h"
#include "gpu.hpp"
#include "logging.hpp"

namespace garfish::tensorrt {
namespace {

void set_communicator(const RankSet& group, const garfish_communicator* handle) {
  const Device device = current_host().device;
  if (handle == nullptr) {
    remove_communicator(group, device);
    return;
  }
  require(handle->value.device() == device, "the communicator is on ", handle->value.device().name(),
          ", but the current device is ", device.name());
  add_communicator(group, handle->value, device.is_cuda() ? make_stream_order() : nullptr);
}

}  // namespace
}  // namespace garfish::tensorrt

garfish_status garfish_tensorrt_set_communicator(const int32_t* group, int32_t group_size,
                                                 const garfish_communicator* communicator) {
  namespace trt = garfish::tensorrt;
  garfish_status failure = GARFISH_ERROR_INTERNAL;
  const bool succeeded = trt::guarded("garfish_tensorrt_set_communicator", false, [&] {
    try {
      trt::require(group != nullptr && group_size > 0, "the group is empty");
      trt::set_communicator(trt::make_rank_set(std::span(group, group_size)), communicator);
      return true;
    } catch (const garfish::Error& error) {
      failure = static_cast<garfish_status>(error.code());
      throw;
    }
  });
  return succeeded ? GARFISH_OK : failure;
}
