#pragma once

// The whole C++ interface. The C one is garfish.h.

#include "garfish/device.hpp"
#include "garfish/diagnostics.hpp"
#include "garfish/error.hpp"
#include "garfish/linear.hpp"
#include "garfish/matrix.hpp"
#include "garfish/quantize.hpp"
#include "garfish/scheme.hpp"
#include "garfish/weights.hpp"
