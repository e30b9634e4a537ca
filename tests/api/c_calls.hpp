#pragma once

// What tests of the C interface share.

#include <gmock/gmock.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <vector>

#include "c/values.hpp"
#include "garfish/garfish.h"
#include "support/environment.hpp"

namespace garfish::testing {

template <class Enum>
constexpr bool same(Enum value, std::int32_t number) {
  return static_cast<std::int32_t>(value) == number;
}

inline constexpr garfish_device host{};

inline void succeeds(garfish_status status) {
  if (status != GARFISH_OK) throw std::runtime_error(garfish_last_error());
}

inline void expect_failure(garfish_status status, garfish_status expected, const char* words) {
  EXPECT_EQ(status, expected);
  EXPECT_THAT(garfish_last_error(), ::testing::HasSubstr(words));
}

/// Calls a function whose last parameter takes a new handle, and owns that.
template <class Handle, class Create, class... Arguments>
std::shared_ptr<Handle> own(void (*destroy)(Handle*), Create create, Arguments... arguments) {
  Handle* handle = nullptr;
  succeeds(create(arguments..., &handle));
  return {handle, destroy};
}

/// Moves matrices to and from the test's device through the C interface.
class CDeviceTest : public DeviceTest {
 protected:
  static garfish_device here() { return detail::to_c(device()); }

  /// Memory on the device that lasts as long as the test.
  void* allocate(std::size_t size) {
    buffers_.push_back(own(garfish_buffer_destroy, garfish_buffer_create, size, here()));
    return garfish_buffer_data(buffers_.back().get());
  }

  garfish_matrix blank(garfish_dtype dtype, std::int64_t rows, std::int64_t columns) {
    return garfish_matrix_of(allocate(sizeof(float) * rows * columns), dtype, rows, columns, here());
  }

  garfish_matrix upload(const std::vector<float>& values, garfish_dtype dtype, std::int64_t rows) {
    const garfish_matrix wide = blank(GARFISH_DTYPE_F32, rows, std::ssize(values) / rows);
    const garfish_matrix result = blank(dtype, rows, wide.columns);
    succeeds(garfish_copy(wide.data, here(), values.data(), host, values.size() * sizeof(float), nullptr));
    succeeds(garfish_convert(&wide, &result, nullptr));
    return result;
  }

  std::vector<float> download(const garfish_matrix& matrix) {
    const garfish_matrix wide = blank(GARFISH_DTYPE_F32, matrix.rows, matrix.columns);
    std::vector<float> values(matrix.rows * matrix.columns);
    succeeds(garfish_convert(&matrix, &wide, nullptr));
    succeeds(garfish_copy(values.data(), host, wide.data, here(), values.size() * sizeof(float), nullptr));
    return values;
  }

  template <class Value>
  garfish_matrix copy_of(const std::vector<Value>& values, garfish_dtype dtype, std::int64_t rows) {
    const std::size_t size = std::span(values).size_bytes();
    void* data = allocate(size);
    succeeds(garfish_copy(data, here(), values.data(), host, size, nullptr));
    return garfish_matrix_of(data, dtype, rows, std::ssize(values) / rows, here());
  }

 private:
  std::vector<std::shared_ptr<garfish_buffer>> buffers_;
};

}  // namespace garfish::testing
