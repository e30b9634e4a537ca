#pragma once

#include "host.hpp"

namespace garfish::cli {

/// The whole command, from its arguments to its exit status. It throws nothing.
int run_program(int count, const char* const* values, const Host& host);

}  // namespace garfish::cli
