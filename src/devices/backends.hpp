#pragma once

#include "backend/backend.hpp"
#include "garfish/device.hpp"

namespace garfish::detail {

/// Throws, with the reason, if this build or this machine cannot use the device.
const Backend& backend_of(Device device);

/// Copies what a view covers to `target`, waits, and points the view at the copy, whose strides may differ.
/// An absent part stays absent.
Buffer move_to(ConstMatrix& view, Device target, Stream stream);

}  // namespace garfish::detail
