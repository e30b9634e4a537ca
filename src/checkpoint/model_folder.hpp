#pragma once

#include <string>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "checkpoint/unused_parts.hpp"
#include "files/file.hpp"
#include "files/json.hpp"

namespace garfish::detail {

inline constexpr const char* config_file_name = "config.json";
inline constexpr const char* weights_file_name = "model.safetensors";
inline constexpr const char* index_file_name = "model.safetensors.index.json";

/// Whether this is the name of a safetensors file, or of an index of such files.
bool is_safetensors(const std::string& name);

/// The same for the formats of weights that Garfish does not read.
bool is_other_weights(const std::string& name);

/// Reads a Hugging Face model's config.json.
Json read_model_config(const Path& folder);

/// Reads the headers of its model.safetensors and any shards that go with it, or failing that of the shards
/// in its index. Failing both, it looks for the same with `other_stem` in place of "model".
TensorMap read_model_tensors(const Path& folder, const UnusedParts& unused, const std::string& other_stem);

/// The folder of the model that `path` names by that folder, or by its weights or a JSON file in it.
Path folder_of_model(const Path& path);
/// Reads the header of a model's safetensors file or, given a shard or their index, of all shards.
TensorMap read_model_tensors_with(const Path& file, const UnusedParts& unused);

/// The config and the indexes of shards that a folder has.
std::vector<Path> json_files_of_model(const Path& folder);

}  // namespace garfish::detail
