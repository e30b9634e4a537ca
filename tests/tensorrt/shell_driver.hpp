#pragma once

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>

#include "plugin.hpp"

namespace garfish::tensorrt::testing {

inline constexpr const char* plugin_library = "libgarfish_tensorrt.so";

/// Keeps warnings in `warnings`, and the latest error.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces.
class Logger final : public nvinfer1::ILogger, public nvinfer1::ILoggerFinder {
 public:
  void log(Severity severity, const char* message) noexcept override;
  nvinfer1::ILogger* findLogger() override { return this; }

  std::string error;
};

Logger& logger();

/// Loads the library as TensorRT does, and gives it `logger`.
std::span<nvinfer1::IPluginCreatorInterface* const> load_creators();

nvinfer1::Dims dims_of(Shape shape);

/// From the first of the library's creators that has the name. Null if that fails.
nvinfer1::IPluginV3* make_plugin(const PluginKind& kind, std::span<const Field> fields,
                                 nvinfer1::TensorRTPhase phase);

void check(cudaError_t status);

using OwnedStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using Graph = std::unique_ptr<std::remove_pointer_t<cudaGraphExec_t>, decltype(&cudaGraphExecDestroy)>;

OwnedStream make_stream();
Graph capture(cudaStream_t stream, const std::function<void()>& enqueue);

}  // namespace garfish::tensorrt::testing
