// The plugins' creators, and the two exports through which TensorRT finds them.

#include <dlfcn.h>

#include <deque>
#include <mutex>
#include <set>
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

  [[nodiscard]] const PluginKind& kind() const { return kind_; }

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

/// The creators in the global registries of the TensorRT libraries that this process has loaded.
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

/// Whether the creator is for this kind of plugin. Looking the name up in the registry would log an error if
/// it is not there.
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

/// TensorRT refuses a whole library if one of its names is taken. Its own libnvinfer_plugin, which trtexec
/// always loads, takes that of the FC plugin, and TensorRT-LLM's library takes two more. So each plugin that
/// replaces another library's is offered twice: in our own namespace, and under its usual name unless that is
/// taken.
class Catalog {
 public:
  Catalog() {
    creators_.emplace_back(garfish_linear);
    for (PluginKind kind : {groupwise_matmul, gemm_all_reduce, fully_connected}) {
      creators_.emplace_back(kind);
      kind.name_space = own_namespace;
      creators_.emplace_back(kind);
    }
    set_warning_handler(warn);
  }

  /// The result lasts as long as this object.
  [[nodiscard]] std::span<nv::IPluginCreatorInterface* const> offer() {
    const std::vector<nv::IPluginCreatorInterface*> registered = registered_creators();
    std::vector<nv::IPluginCreatorInterface*> offered;
    for (Creator& creator : creators_) {
      const auto is_rival = [&](const nv::IPluginCreatorInterface* other) {
        return other != &creator && makes(*other, creator.kind());
      };
      if (std::ranges::none_of(registered, is_rival)) {
        offered.push_back(&creator);
      } else {
        log(Severity::kINFO, std::string("Garfish: another ") + creator.kind().name +
                                 " is registered; Garfish's is in the namespace '" + own_namespace + "'");
      }
    }
    const std::scoped_lock lock(mutex_);
    return *offers_.insert(std::move(offered)).first;
  }

 private:
  static constexpr const char* own_namespace = "garfish";

  std::deque<Creator> creators_;
  std::mutex mutex_;
  std::set<std::vector<nv::IPluginCreatorInterface*>> offers_;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): TensorRT looks these up by name.

extern "C" GARFISH_API void setLoggerFinder(nv::ILoggerFinder* finder) noexcept {
  logger_finder = finder;
}

extern "C" GARFISH_API nv::IPluginCreatorInterface* const* getCreators(std::int32_t& count) noexcept {
  count = 0;
  return guarded("Garfish", nullptr, [&] {
    static Catalog catalog;
    const std::span creators = catalog.offer();
    count = static_cast<std::int32_t>(creators.size());
    return creators.data();
  });
}

// NOLINTEND(readability-identifier-naming)

}  // namespace garfish::tensorrt
