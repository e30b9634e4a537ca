#pragma once

#include "backend/backend.hpp"

namespace garfish::detail::cpu {

const Backend& backend();

}  // namespace garfish::detail::cpu
