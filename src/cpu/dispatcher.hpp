#pragma once

#include "backend/dispatcher.hpp"

namespace garfish::detail::cpu {

const Dispatcher& dispatcher();

}  // namespace garfish::detail::cpu
