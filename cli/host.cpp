#include "host.hpp"

#include <algorithm>
#include <filesystem>

namespace garfish::cli {
namespace {

[[noreturn]] void fail_without_torch() {
  throw Error(ErrorCode::unsupported,
              "--calibrate and compare need PyTorch; use the garfish command of the Python package "
              "garfish[transformers], which pip installs");
}

}  // namespace

std::string Host::find_model(const std::string& name) const {
  const bool has_owner =
      std::ranges::count(name, '/') == 1 && name.find_first_of("/.~") != 0 && !name.ends_with('/');
  if (std::error_code error; !has_owner || std::filesystem::exists(name, error) || error) return name;
  throw Error(ErrorCode::io, "'" + name +
                                 "' does not exist; for a model on the hub, use the garfish command of the "
                                 "Python package garfish, which pip installs");
}

void Host::start_torch(int /*threads*/) const {
  fail_without_torch();
}

void Host::calibrate(ModelWriter& /*writer*/, const QuantizeCommand& /*command*/, Device /*device*/) const {
  fail_without_torch();
}

Comparison Host::compare(const CompareCommand& /*command*/, Device /*device*/) const {
  fail_without_torch();
}

}  // namespace garfish::cli
