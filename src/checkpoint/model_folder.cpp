#include "checkpoint/model_folder.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/shards.hpp"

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

TensorMap read_model_tensors(const Path& folder, const UnusedParts& unused, const std::string& other_stem) {
  if (is_present(folder / weights_file_name))
    return read_model_tensors_with(folder / weights_file_name, unused);
  if (is_present(folder / index_file_name)) return read_shards(folder / index_file_name, unused);
  for (const std::string& name : list_folder(folder)) {
    if (name == other_stem + ".safetensors") return read_model_tensors_with(folder / name, unused);
    if (name == concat(other_stem, ".safetensors", index_suffix)) return read_shards(folder / name, unused);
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

TensorMap read_model_tensors_with(const Path& file, const UnusedParts& unused) {
  const Path folder = folder_of_model(file);
  if (file.native().ends_with(index_suffix)) return read_shards(folder / file.filename(), unused);
  for (const std::string& name : list_folder(folder)) {
    if (!name.ends_with(concat(".safetensors", index_suffix))) continue;
    for (const auto& [tensor, shard] : Json::read(folder / name)["weight_map"].members()) {
      if (shard.string() == file.filename()) return read_shards(folder / name, unused);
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
