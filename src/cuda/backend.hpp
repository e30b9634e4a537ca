#pragma once

#include <optional>
#include <vector>

#include "backend/backend.hpp"
#include "garfish/device.hpp"

// The namespace is not `cuda`, which would hide the toolkit's.
namespace garfish::detail::gpu {

/// The back end for a GPU, or for the partition of it that this thread's context has. Throws, with the
/// reason, if it cannot be used.
const Backend& backend(int index);

std::optional<int> first_usable_device();

/// The back end, the driver, each GPU, cuBLASLt and NCCL.
std::vector<Component> components();

}  // namespace garfish::detail::gpu
