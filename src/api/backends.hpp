#pragma once

#include "backend/backend.hpp"
#include "garfish/device.hpp"

namespace garfish::detail {

/// Throws, with the reason, if this build or this machine cannot use the device.
const Backend& backend_of(Device device);

}  // namespace garfish::detail
