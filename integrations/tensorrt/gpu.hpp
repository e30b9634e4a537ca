// All that the plugins ask of CUDA themselves.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "communicators.hpp"
#include "plugin.hpp"

namespace garfish::tensorrt {

/// TensorRT works on the thread's current GPU.
Host current_host();

/// The number of the capture that the stream is in, if any.
std::optional<std::uint64_t> capture_of(Stream stream);

/// For streams of the current GPU.
std::unique_ptr<StreamOrder> make_stream_order();

}  // namespace garfish::tensorrt
