#include "checkpoint/producers.hpp"

#include <array>
#include <string_view>
#include <utility>

#include "checkpoint/compressed_tensors.hpp"

namespace garfish::detail {
namespace {

constexpr auto importers = std::to_array<std::pair<std::string_view, Importer>>({
    {"auto-round", import_auto_round},
    {"awq", import_awq},
    {compressed_tensors::producer_name, import_compressed_tensors},
    {"gptq", import_gptq},
});

/// Files that hold the settings in place of config.json, and the producer meant if they name none.
constexpr auto settings_files = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"quantize_config.json", "gptq"},
    {"quant_config.json", "awq"},
    {"hf_quant_config.json", "modelopt"},
});

Quantization described_by(const Json& settings, std::string_view usual_producer) {
  return {settings.first_of({"quant_method", "method"}).choice_or(usual_producer), settings};
}

}  // namespace

Quantization find_quantization(const Path& folder, const Json& config) {
  for (const Json& settings : {config["quantization_config"], config["text_config"]["quantization_config"],
                               config["compression_config"]}) {
    if (!settings.members().empty()) return described_by(settings, "an unnamed method");
  }
  for (const auto& [name, producer] : settings_files) {
    if (is_present(folder / name)) return described_by(Json::read(folder / name), producer);
  }
  return {};
}

Importer importer_for(const Path& folder, const std::string& producer) {
  if (producer.empty()) fail(ErrorCode::unsupported, shown(folder), " is not quantized; quantize it first");
  std::string readable;
  for (const auto& [name, importer] : importers) {
    if (name == producer) return importer;
    readable += concat(readable.empty() ? "" : ", ", name);
  }
  fail(ErrorCode::unsupported, shown(folder), " was quantized with ", detail::quoted(producer),
       ", which is not supported; this version reads ", readable);
}

}  // namespace garfish::detail
