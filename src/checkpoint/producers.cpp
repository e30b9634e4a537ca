#include "checkpoint/producers.hpp"

#include <array>
#include <string_view>

#include "checkpoint/settings.hpp"

namespace garfish::detail {
namespace {

struct Producer {
  std::string_view name;
  std::unique_ptr<Importer> (*importer)(const QuantizationConfig& config);
  /// The file that may hold its settings, in place of config.json or as well.
  std::string_view side_file = {};
};

constexpr auto producers = std::to_array<Producer>({
    {"gptq", gptq_importer, "quantize_config.json"},
    {"awq", awq_importer, "quant_config.json"},
    {"auto-round", auto_round_importer},
    {"compressed-tensors", compressed_tensors_importer},
    {"modelopt", modelopt_importer, "hf_quant_config.json"},
    {"fp8", fp8_importer},
    {"mxfp4", mxfp4_importer},
});

std::string producer_in(const Json& settings, std::string_view usual) {
  const std::string method = settings.first_of({"quant_method", "method"}).choice_or(usual);
  // Some files have vLLM's names for ModelOpt's formats, such as "modelopt_fp4".
  return method.starts_with("modelopt_") ? "modelopt" : method;
}

QuantizationConfig in_config(const Json& config) {
  for (const Json& settings : {config["quantization_config"], config["text_config"]["quantization_config"],
                               config["compression_config"]}) {
    if (settings.members().empty()) continue;
    // Older files of these two have no `quant_method`.
    std::string_view usual = settings["config_groups"].is_present() ? "compressed-tensors" : "";
    if (settings["quant_algo"].is_present()) usual = "modelopt";
    const std::string producer = producer_in(settings, usual);
    // Some configs were given a copy of ModelOpt's side file, which has the settings one level down.
    const bool is_wrapped = producer == "modelopt" && settings["quantization"].is_present();
    return {producer, is_wrapped ? settings["quantization"] : settings};
  }
  return {};
}

/// No tensor tells GPTQ's two versions apart, so a disagreement would go unnoticed.
void check_same_format(const Json& settings, const Json& side_settings) {
  const Json format = settings.first_of({"checkpoint_format", "format"});
  const Json side_format = side_settings.first_of({"checkpoint_format", "format"});
  if (format.is_present() && side_format.is_present() && format.choice_or("") != side_format.choice_or(""))
    side_format.reject(ErrorCode::invalid_file, "contradicts config.json");
}

}  // namespace

QuantizationConfig find_quantization(const Path& folder, const Json& config) {
  QuantizationConfig found = in_config(config);
  found.naming = LayerNaming(config);
  for (const Producer& producer : producers) {
    const bool is_relevant = found.producer.empty() || found.producer == producer.name;
    if (!is_relevant || producer.side_file.empty() || !is_present(folder / producer.side_file)) continue;
    Json side = Json::read(folder / producer.side_file);
    if (side["quantization"].is_present()) side = side["quantization"];
    check_same_format(found.settings, side);
    return {found.producer.empty() ? producer_in(side, producer.name) : found.producer,
            found.settings.is_present() ? found.settings.backed_by(side) : side, found.naming};
  }
  if (found.producer.empty() && found.settings.is_present()) found.producer = "an unnamed method";
  return found;
}

std::vector<Path> side_files_in(const Path& folder) {
  std::vector<Path> files;
  for (const Producer& producer : producers) {
    if (!producer.side_file.empty() && is_present(folder / producer.side_file))
      files.push_back(folder / producer.side_file);
  }
  return files;
}

std::unique_ptr<Importer> importer_for(const Path& folder, const QuantizationConfig& quantization) {
  std::string readable;
  for (const Producer& producer : producers) {
    if (producer.name == quantization.producer) {
      expect_plain_weights(quantization.settings);
      return producer.importer(quantization);
    }
    readable += concat(readable.empty() ? "" : ", ", producer.name);
  }
  fail(ErrorCode::unsupported, shown(folder), " was quantized with ", detail::quoted(quantization.producer),
       ", which is not supported; this version reads ", readable);
}

}  // namespace garfish::detail
