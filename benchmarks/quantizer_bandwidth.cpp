// Usage: quantizer_bandwidth [DEVICE [N K]]
// Times the quantizer's kernels alone on a bf16 matrix, 8192 x 28672 by default, in groups of 128. Bandwidth
// counts each byte of the input and of the outputs once. Every timed result is compared with the CPU's.

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"
#include "garfish/garfish.hpp"
#include "weights/quantizer.hpp"

namespace garfish::detail {
namespace {

struct Case {
  const char* name;
  Scheme scheme;
  bool is_transposed = false;
  CodeForm form = CodeForm::rows;
  bool searches = false;
};

/// A case's input and outputs on one device.
class Problem {
 public:
  Problem(const Case& chosen, std::int64_t outputs, std::int64_t inputs, Device device) : device_(device) {
    const Matrix dense = allocate(DType::bf16, outputs, inputs, chosen.is_transposed);
    fill_random(dense, 0.02F, 1);
    job_ = {.dense = dense,
            .rule = {chosen.scheme, dense.dtype},
            .searches = chosen.searches,
            .form = chosen.form,
            .codes = {},
            .scales = {},
            .zeros = {},
            .first_fault = reinterpret_cast<std::uint64_t*>(fault_.data())};
    const std::int64_t groups = chosen.scheme.group_count(inputs);
    if (chosen.form == CodeForm::pairs) {
      job_.codes = allocate(DType::int8, outputs / 2, inputs, false);
      job_.scales = allocate(dense.dtype, outputs, groups, true);
      job_.zeros = allocate(dense.dtype, outputs, groups, true);
    } else {
      job_.codes =
          allocate(chosen.scheme.weight_bits() == 4 ? DType::uint4 : DType::uint8, outputs, inputs, false);
      job_.scales = allocate(dense.dtype, outputs, groups, false);
      if (chosen.scheme.zero_kind == ZeroKind::point)
        job_.zeros = allocate(DType::uint8, outputs, groups, false);
    }
    synchronize(device);
  }

  void run(Stream stream) const { backend_of(device_).jobs().quantize(job_, stream); }

  [[nodiscard]] std::size_t bytes() const {
    return extent_bytes(job_.dense) + extent_bytes(job_.codes) + extent_bytes(job_.scales) +
           extent_bytes(job_.zeros);
  }

  [[nodiscard]] std::vector<std::string> results() const {
    std::vector<std::string> parts;
    for (const Matrix& matrix : {job_.codes, job_.scales, job_.zeros}) {
      std::string& part = parts.emplace_back(extent_bytes(matrix), '\0');
      copy(part.data(), Device::cpu(), matrix.data, device_, part.size());
    }
    return parts;
  }

 private:
  Matrix allocate(DType dtype, std::int64_t rows, std::int64_t columns, bool is_transposed) {
    void* data = memory_.emplace_back(rows * columns * bit_width(dtype) / 8, device_).data();
    return is_transposed ? Matrix(data, dtype, {columns, rows}, device_).transposed()
                         : Matrix(data, dtype, {rows, columns}, device_);
  }

  Device device_;
  std::vector<Buffer> memory_;
  Buffer fault_{sizeof(std::uint64_t), device_};
  Quantization job_{};
};

void report(const Case& chosen, std::int64_t outputs, std::int64_t inputs, Device device) {
  const Problem problem(chosen, outputs, inputs, device);
  const double us = backend_of(device).timer().time_us(
      [&](std::int64_t, Stream stream) { problem.run(stream); }, 1, Effort::thorough);
  if (device.is_cuda()) {
    const Problem on_cpu(chosen, outputs, inputs, Device::cpu());
    on_cpu.run(nullptr);
    if (problem.results() != on_cpu.results())
      fail(ErrorCode::internal, chosen.name, " differs from the CPU");
  }
  std::printf("%-28s %12.1f us %9.1f GB/s\n", chosen.name, us,
              static_cast<double>(problem.bytes()) / us / 1000);
}

void report_all(const std::vector<std::string>& arguments) {
  require(arguments.size() <= 1 || arguments.size() == 3, "usage: quantizer_bandwidth [DEVICE [N K]]");
  const Device device = arguments.empty() ? Device::preferred() : Device::parse(arguments[0]);
  const std::int64_t outputs = arguments.size() == 3 ? std::stoll(arguments[1]) : 8192;
  const std::int64_t inputs = arguments.size() == 3 ? std::stoll(arguments[2]) : 28672;
  check_layer({}, outputs, inputs);
  require(outputs % 2 == 0 && inputs % 128 == 0, "N must be even and K a multiple of 128");
  std::puts(concat(device.description(), "; N = ", outputs, ", K = ", inputs).c_str());

  constexpr Scheme int4;
  constexpr Scheme int8{.weight_type = WeightType::int8};
  constexpr Scheme points{.zero_kind = ZeroKind::point};
  for (const Case& chosen : {Case{"int4 absmax from [N,K]", int4}, Case{"int4 absmax from [K,N]", int4, true},
                             Case{"wi4a16", int4, true, CodeForm::pairs},
                             Case{"int8 absmax from [N,K]", int8}, Case{"int4 minmax from [N,K]", points},
                             Case{"int4 search from [N,K]", int4, false, CodeForm::rows, true},
                             Case{"the same with zero points", points, false, CodeForm::rows, true}}) {
    report(chosen, outputs, inputs, device);
  }
}

}  // namespace
}  // namespace garfish::detail

int main(int argc, char** argv) {
  try {
    garfish::detail::report_all({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "quantizer_bandwidth: %s\n", error.what());
    return 1;
  }
}
