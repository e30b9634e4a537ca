#include "checkpoint/model_folder.hpp"

#include <algorithm>
#include <array>
#include <map>

namespace garfish::detail {
namespace {

constexpr std::string_view index_suffix = ".index.json";

/// The kind of file that this is or is the index of, such as ".bin".
std::string extension_of(std::string name) {
  if (name.ends_with(index_suffix)) name.resize(name.size() - index_suffix.size());
  return Path(name).extension();
}

[[noreturn]] void fail_with_other_weights(const Path& file) {
  fail(ErrorCode::unsupported, shown(file), " is not in the safetensors format",
       extension_of(file) == ".gguf" ? " but GGUF" : "", "; convert it first");
}

[[noreturn]] void fail_without_weights(const Path& folder) {
  const std::vector<std::string> names = list_folder(folder);
  const auto other = std::ranges::find_if(names, is_other_weights);
  if (other != names.end() && std::ranges::none_of(names, is_safetensors))
    fail_with_other_weights(folder / *other);
  fail(ErrorCode::io, shown(folder), " has neither ", weights_file_name, " nor ", index_file_name,
       is_present(folder / config_file_name) ? "" : concat(", and no ", config_file_name));
}

TensorMap read_shard(const Path& folder, const Json& entry) {
  const std::string name = entry.string();
  if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos || name == "..") {
    entry.reject(ErrorCode::invalid_file,
                 concat("names ", detail::quoted(name), ", not a file of its folder"));
  }
  std::error_code error;
  if (!exists(folder / name, error) && !error) {
    fail(ErrorCode::io, "the shard ", shown(folder / name), " is missing; download or copy it again");
  }
  return TensorMap::read(folder / name);
}

TensorMap read_shards(const Path& folder, const std::string& index_name) {
  const Json weight_map = Json::read(folder / index_name)["weight_map"];
  std::map<std::string, TensorMap> shards;
  TensorMap::Entries entries;
  for (const auto& [name, entry] : weight_map.members()) {
    auto shard = shards.find(entry.string());
    if (shard == shards.end()) shard = shards.emplace(entry.string(), read_shard(folder, entry)).first;
    entries.emplace(name, shard->second.at(name));
  }
  if (entries.empty()) weight_map.reject(ErrorCode::invalid_file, "lists no tensors");
  for (const auto& [file, shard] : shards) {
    for (const auto& [name, tensor] : shard.entries()) {
      if (!entries.contains(name))
        tensor.reject(ErrorCode::invalid_file, concat("is not in ", shown(index_name)));
    }
  }
  return {folder, std::move(entries)};
}

}  // namespace

bool is_safetensors(const std::string& name) {
  return extension_of(name) == ".safetensors";
}

bool is_other_weights(const std::string& name) {
  constexpr auto extensions = std::to_array<std::string_view>(
      {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".pt", ".pth", ".tflite"});
  return std::ranges::count(extensions, extension_of(name)) > 0;
}

Json read_model_config(const Path& folder) {
  if (!is_folder(folder)) {
    fail(ErrorCode::io, shown(folder), is_present(folder) ? " is not a folder" : " does not exist",
         "; name the local folder that holds the model's ", config_file_name);
  }
  return Json::read(folder / config_file_name);
}

TensorMap read_model_tensors(const Path& folder, const std::string& other_stem) {
  if (is_present(folder / weights_file_name)) return read_model_tensors_with(folder / weights_file_name);
  if (is_present(folder / index_file_name)) return read_shards(folder, index_file_name);
  for (const std::string& name : list_folder(folder)) {
    if (name == other_stem + ".safetensors") return read_model_tensors_with(folder / name);
    if (name == concat(other_stem, ".safetensors", index_suffix)) return read_shards(folder, name);
  }
  fail_without_weights(folder);
}

Path folder_of_model(const Path& path) {
  if (is_folder(path)) return path;
  if (!is_present(path))
    fail(ErrorCode::io, shown(path), " does not exist; name the local folder that holds the model");
  if (is_other_weights(path)) fail_with_other_weights(path);
  if (path.extension() != ".safetensors" && path.extension() != ".json")
    fail(ErrorCode::io, shown(path), " is neither a model's folder nor a safetensors file");
  // A link stays unresolved, since in the hub's cache it leads away from the model's other files.
  return path.has_parent_path() ? path.parent_path() : ".";
}

TensorMap read_model_tensors_with(const Path& file) {
  const Path folder = folder_of_model(file);
  if (file.native().ends_with(index_suffix)) return read_shards(folder, file.filename());
  for (const std::string& name : list_folder(folder)) {
    if (!name.ends_with(concat(".safetensors", index_suffix))) continue;
    for (const auto& [tensor, shard] : Json::read(folder / name)["weight_map"].members()) {
      if (shard.string() == file.filename()) return read_shards(folder, name);
    }
  }
  return TensorMap::read(file);
}

std::vector<Path> json_files_of_model(const Path& folder) {
  std::vector<Path> files;
  for (const std::string& name : list_folder(folder)) {
    if (name == config_file_name || name.ends_with(index_suffix)) files.push_back(folder / name);
  }
  return files;
}

}  // namespace garfish::detail
