#include "communicators.hpp"
#include "support/warnings.hpp"
#include "tensorrt/driver.hpp"

namespace garfish::tensorrt::testing {
namespace {

Host host_of(Device device) {
  return {.device = device, .warn = [](std::string_view message) { warnings.emplace_back(message); }};
}

}  // namespace

bool can_drive(Device /*device*/) {
  return true;
}

bool can_declare(DType /*dtype*/) {
  return true;
}

std::unique_ptr<Plugin> create(const PluginKind& kind, const Fields& fields, Device device) {
  return kind.create(fields.all(), host_of(device));
}

std::unique_ptr<Plugin> restore(const PluginKind& kind, std::span<const Field> saved, Device device) {
  garfish::testing::Warnings of_library;
  std::unique_ptr<Plugin> plugin = kind.restore(saved, host_of(device));
  for (std::string& message : of_library.take()) warnings.push_back(std::move(message));
  return plugin;
}

void set_communicator(std::span<const std::int32_t> group, const Communicator* communicator, Device device) {
  if (communicator != nullptr) {
    add_communicator(make_rank_set(group), *communicator, nullptr);
  } else {
    remove_communicator(make_rank_set(group), device);
  }
}

}  // namespace garfish::tensorrt::testing
