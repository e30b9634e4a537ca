// The plugins' creators, and the two exports through which TensorRT finds them.

#include <dlfcn.h>

#include <deque>
#include <vector>

#include "gpu.hpp"
#include "logging.hpp"
#include "shell.hpp"
#include "tensorrt_types.hpp"

namespace garfish::tensorrt {
namespace {

namespace nv = nvinfer1;

class Creator final : public nv::IPluginCreatorV3One {
 public:
  explicit Creator(const PluginKind& kind) : kind_(kind) { field_names_.assign(kind.fields); }

  [[nodiscard]] const char* getPluginName() const noexcept override { return kind_.name; }
  [[nodiscard]] const char* getPluginVersion() const noexcept override { return plugin_version; }
  [[nodiscard]] const char* getPluginNamespace() const noexcept override { return kind_.name_space; }
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &field_names_.collection(); }

  nv::IPluginV3* createPlugin(const char* name, const nv::PluginFieldCollection* collection,
                              nv::TensorRTPhase phase) noexcept override {
    std::string label;
    return guarded(label, nullptr, [&] {
      label = std::string(kind_.name) + " '";
      append(label, name != nullptr ? name : "");
      label += "'";
      const std::vector<Field> fields = from_tensorrt(collection);
      return make_shell(kind_, label,
                        phase == nv::TensorRTPhase::kBUILD ? kind_.create(fields, current_host())
                                                           : kind_.restore(fields, current_host()));
    });
  }

 private:
  PluginKind kind_;
  FieldList field_names_;
};

/// Those in the global registries of the TensorRT libraries that this process has loaded.
std::vector<nv::IPluginCreatorInterface*> registered_creators() {
  std::vector<nv::IPluginCreatorInterface*> creators;
  for (const std::string stem : {"libnvinfer.so.", "libnvinfer_lean.so."}) {
    const std::unique_ptr<void, int (*)(void*)> library(
        dlopen((stem + std::to_string(NV_TENSORRT_MAJOR)).c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
    void* function = library ? dlsym(library.get(), "getPluginRegistry") : nullptr;
    if (function == nullptr) continue;
    std::int32_t count = 0;
    const auto* first = reinterpret_cast<decltype(&getPluginRegistry)>(function)()->getAllCreators(&count);
    creators.insert(creators.end(), first, first + count);
  }
  return creators;
}

/// Asking the registry for a name instead would log an error when nobody has it.
bool makes(const nv::IPluginCreatorInterface& creator, const PluginKind& kind) {
  const auto has_name = [&](const auto& named) {
    const auto is = [](const char* text, std::string_view value) { return text != nullptr && text == value; };
    return is(named.getPluginName(), kind.name) && is(named.getPluginVersion(), plugin_version) &&
           is(named.getPluginNamespace(), kind.name_space);
  };
  const std::string_view interface = creator.getInterfaceInfo().kind;
  if (interface == "PLUGIN CREATOR_V1") return has_name(static_cast<const nv::IPluginCreator&>(creator));
  return interface == "PLUGIN CREATOR_V3ONE" &&
         has_name(static_cast<const nv::IPluginCreatorV3One&>(creator));
}

/// TensorRT refuses a whole library if one of its names is taken, and its own libnvinfer_plugin, which
/// trtexec always loads, takes that of the FC plugin. So that creator comes last, to be left out, and has a
/// twin in a namespace of ours.
class Catalog {
 public:
  Catalog() {
    PluginKind twin = fully_connected;
    twin.name_space = "garfish";
    for (const PluginKind& kind : {garfish_linear, groupwise_matmul, gemm_all_reduce, twin, fully_connected})
      pointers_.push_back(&creators_.emplace_back(kind));
    set_warning_handler(warn);
  }

  [[nodiscard]] std::span<nv::IPluginCreatorInterface* const> offer() const {
    const auto is_rival = [&](const nv::IPluginCreatorInterface* other) {
      return other != pointers_.back() && makes(*other, fully_connected);
    };
    if (std::ranges::none_of(registered_creators(), is_rival)) return pointers_;
    log(Severity::kINFO,
        "Garfish: another CustomFCPluginDynamic is registered; Garfish's is in the namespace 'garfish'");
    return std::span(pointers_).first(pointers_.size() - 1);
  }

 private:
  std::deque<Creator> creators_;
  std::vector<nv::IPluginCreatorInterface*> pointers_;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): TensorRT looks these up by name.

extern "C" GARFISH_API void setLoggerFinder(nv::ILoggerFinder* finder) noexcept {
  logger_finder = finder;
}

extern "C" GARFISH_API nv::IPluginCreatorInterface* const* getCreators(std::int32_t& count) noexcept {
  count = 0;
  return guarded("Garfish", nullptr, [&] {
    static const Catalog catalog;
    const std::span creators = catalog.offer();
    count = static_cast<std::int32_t>(creators.size());
    return creators.data();
  });
}

// NOLINTEND(readability-identifier-naming)

}  // namespace garfish::tensorrt
