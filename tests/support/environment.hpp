#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <optional>
#include <string>

#include "garfish/device.hpp"

namespace garfish::testing {

/// Call from `SetUp`. Without a usable GPU the test is skipped, or fails if GARFISH_REQUIRE_GPU is 1.
void need_gpu();

/// A test of the first GPU. Its suite's name starts with "Gpu", so that `*Gpu*` selects all such tests.
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override { need_gpu(); }
};

/// A test that runs once on the CPU and once on the first GPU; see GARFISH_ON_EACH_DEVICE.
class DeviceTest : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device().is_cuda()) need_gpu();
  }
  static Device device() { return GetParam(); }
};

#define GARFISH_ON_EACH_DEVICE(Suite)                                                 \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values(Device::cpu(), Device::cuda()), \
                           [](const auto& instance) { return instance.param.is_cuda() ? "Gpu" : "Cpu"; })

/// A file or folder under the one that GARFISH_TEST_DATA names, if it is there.
std::optional<std::filesystem::path> outside_data(const std::string& relative_path);

}  // namespace garfish::testing

namespace garfish {

inline std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << device.name();
}

}  // namespace garfish
