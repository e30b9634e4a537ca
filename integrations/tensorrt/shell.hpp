#pragma once

#include <NvInferRuntime.h>

#include <memory>
#include <string>

#include "plugin.hpp"

namespace garfish::tensorrt {

inline constexpr const char* plugin_version = "1";

/// The IPluginV3 over any `Plugin`, which the caller owns. `label` starts its entries in the log.
nvinfer1::IPluginV3* make_shell(const PluginKind& kind, std::string label, std::unique_ptr<Plugin> plugin);

}  // namespace garfish::tensorrt
