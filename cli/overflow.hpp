#pragma once

#include <string_view>

#include "garfish/matrix.hpp"

namespace garfish::cli {

/// Throws if `result`, which `subject` names, has a value past the range of its type though `from` is finite.
/// Both hold f32, f16 or bf16, on any device. `from` may be empty.
void check_range(std::string_view subject, const ConstMatrix& from, const ConstMatrix& result);

}  // namespace garfish::cli
