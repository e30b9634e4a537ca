#include "gpu.hpp"

#include <cuda_runtime_api.h>

#include <string>

#include "logging.hpp"

namespace garfish::tensorrt {
namespace {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw Error(ErrorCode::device, std::string("CUDA cannot ") + action + ": " + cudaGetErrorString(status));
}

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
  return {event, cudaEventDestroy};
}

/// No dependency may cross the edge of a capture, so captured calls have an event of their own.
class EventOrder final : public StreamOrder {
 public:
  void follow_last(Stream stream) override {
    const std::optional<std::uint64_t> capture = capture_of(stream);
    if (capture && capture != last_capture_) return;
    check(cudaStreamWaitEvent(stream, (capture ? captured_ : direct_).get()), "order two streams");
  }

  void become_last(Stream stream) override {
    const std::optional<std::uint64_t> capture = capture_of(stream);
    check(cudaEventRecord((capture ? captured_ : direct_).get(), stream), "record an event");
    if (capture) last_capture_ = capture;
  }

 private:
  Event direct_ = make_event();
  Event captured_ = make_event();
  std::optional<std::uint64_t> last_capture_;
};

}  // namespace

Host current_host() {
  // Without a driver there can be no TensorRT engine, so the caller's tensors are in host memory.
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) return {Device::cpu(), 0, warn};

  constexpr const char* action = "query the current GPU";
  int index = 0;
  int major = 0;
  int minor = 0;
  check(cudaGetDevice(&index), action);
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index), action);
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index), action);
  return {Device::cuda(index), 10 * major + minor, warn};
}

std::optional<std::uint64_t> capture_of(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  if (cudaStreamGetCaptureInfo(stream, &status, &capture) != cudaSuccess ||
      status == cudaStreamCaptureStatusNone)
    return std::nullopt;
  return capture;
}

std::unique_ptr<StreamOrder> make_stream_order() {
  return std::make_unique<EventOrder>();
}

}  // namespace garfish::tensorrt
