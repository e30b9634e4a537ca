#pragma once

#include <filesystem>
#include <vector>

#include "outline.hpp"

namespace garfish::fuzzing {

/// Writes each section that is titled as a model's file. One of safetensors lists its tensors.
void write_model(const std::vector<Section>& sections, const std::filesystem::path& folder);

}  // namespace garfish::fuzzing
