#pragma once

#include <memory>

#include "backend/executor.hpp"
#include "cpu/kernel.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::cpu {

std::unique_ptr<const ProductExecutor> make_executor(const PackedLayout& layout, const Kernel& kernel);

}  // namespace garfish::detail::cpu
