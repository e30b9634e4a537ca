#pragma once

#include "backend/row_pass.hpp"

namespace garfish::detail::cpu {

/// Adds the residual and applies the norm, each if the pass has it.
void pass_over_rows(const RowPass& pass);

}  // namespace garfish::detail::cpu
