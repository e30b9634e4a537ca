#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "garfish/linear.hpp"

// Checks of the arguments of a call. Each throws, naming the argument.

namespace garfish::detail {

void check_token_count(std::int64_t tokens);

void check_operands(const LayerSpec& spec, Device device, const ConstMatrix& x, const ConstMatrix& y,
                    const ForwardOptions& options);

void check_workspace_is_apart(std::span<const std::byte> workspace, const ConstMatrix& x,
                              const ConstMatrix& y, const ForwardOptions& options);

}  // namespace garfish::detail
