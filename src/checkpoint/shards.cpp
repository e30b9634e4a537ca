#include "checkpoint/shards.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "checkpoint/architecture.hpp"
#include "checkpoint/layer_naming.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

/// The files that an index names, of which those that are missing have no tensors.
using Shards = std::map<std::string, std::optional<TensorMap>>;

std::optional<TensorMap> read_shard(const Path& folder, const Json& entry) {
  const std::string name = entry.string();
  if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos || name == "..") {
    entry.reject(ErrorCode::invalid_file,
                 concat("names ", detail::quoted(name), ", not a file of its folder"));
  }
  std::error_code error;
  if (!exists(folder / name, error) && !error) return std::nullopt;
  return TensorMap::read(folder / name);
}

/// Adds the tensors that the index omits, or has in the wrong shard.
void add_unlisted(const Shards& shards, const UnusedParts& unused, TensorMap::Entries& listed) {
  TensorMap::Entries unlisted;
  for (const auto& [file, shard] : shards) {
    if (!shard) continue;
    for (const auto& [name, tensor] : shard->entries()) {
      if (listed.contains(name)) continue;
      const auto [first, is_new] = unlisted.emplace(name, tensor);
      if (is_new || unused.has(name)) continue;
      tensor.reject(ErrorCode::invalid_file, concat("is also in ", shown(first->second.file->path()),
                                                    ", and the index does not say which one counts"));
    }
  }
  listed.merge(unlisted);
}

/// Such as "layers", "visual" or "lm_head".
std::string_view top_module_of(std::string_view tensor) {
  return parts_of(without_wrappers(tensor)).front();
}

/// Tells which absent tensors are not missed.
class Absences {
 public:
  Absences(const TensorMap& tensors, const UnusedParts& unused) : tensors_(&tensors), unused_(&unused) {
    for (const auto& [name, tensor] : tensors.entries()) top_modules_.insert(top_module_of(name));
  }

  [[nodiscard]] bool is_unused(const std::string& name) const {
    return unused_->has(name) || unused_->is_of_tied_head(name, *tensors_) || is_attention_scale(name) ||
           is_computed_buffer(name);
  }

  /// An index that was copied from the dense model lists the weights that codes have replaced.
  [[nodiscard]] bool is_replaced(const std::string& name) const {
    const auto is_stored = [&](const char* part) {
      return tensors_->find(concat(parent_of(name), part)) != nullptr;
    };
    return last_part(name) == "weight" && (is_stored(".weight_packed") || is_stored(".qweight"));
  }

  /// Whether it is of a tower or a further head that has been removed whole.
  [[nodiscard]] bool is_of_removed_module(const std::string& name) const {
    const std::string_view module = top_module_of(name);
    const bool is_essential = is_embedding(module) || is_head(module) || module == "layers" ||
                              module.find("norm") != std::string_view::npos;
    return module != last_part(name) && !is_essential && !top_modules_.contains(module);
  }

 private:
  const TensorMap* tensors_;
  const UnusedParts* unused_;
  std::set<std::string_view> top_modules_;
};

}  // namespace

TensorMap read_shards(const Path& index, const UnusedParts& unused) {
  const Path folder = index.parent_path();
  const Json weight_map = Json::read(index)["weight_map"];
  const std::vector<std::pair<std::string, Json>> listing = weight_map.members();
  if (listing.empty()) weight_map.reject(ErrorCode::invalid_file, "lists no tensors");

  Shards shards;
  TensorMap::Entries entries;
  for (const auto& [name, entry] : listing) {
    auto shard = shards.find(entry.string());
    if (shard == shards.end()) shard = shards.emplace(entry.string(), read_shard(folder, entry)).first;
    if (const StoredTensor* tensor = shard->second ? shard->second->find(name) : nullptr)
      entries.emplace(name, *tensor);
  }
  add_unlisted(shards, unused, entries);
  TensorMap tensors(folder, std::move(entries));

  const Absences absences(tensors, unused);
  for (const auto& [name, entry] : listing) {
    if (tensors.find(name) != nullptr || absences.is_unused(name)) continue;
    const Path shard = folder / entry.string();
    if (!shards.at(entry.string()))
      fail(ErrorCode::io, "the shard ", shown(shard), " is missing; download or copy it again");
    // A layer that needs a scale for its activations says so itself.
    if (absences.is_replaced(name) || absences.is_of_removed_module(name) || is_activation_scale(name))
      continue;
    fail(ErrorCode::invalid_file, shown(shard), " lacks the tensor ", detail::quoted(name), ", which ",
         shown(index.filename()), " lists");
  }
  return tensors;
}

}  // namespace garfish::detail
