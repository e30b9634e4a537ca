#include <atomic>
#include <cstring>
#include <vector>

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/parallel.hpp"
#include "parallel/signature.hpp"
#include "parallel/transports.hpp"

namespace garfish::detail {
namespace {

/// CPU ranks gather all parts through their group, and each adds them up as a GPU does.
class HostReducer final : public Reducer {
 public:
  HostReducer(const Group& group, double timeout_seconds) : meeting_(group, timeout_seconds) {}

  void sum(const Part& part, const Matrix& y, bool /*dependent*/, Stream stream) override {
    part.write(0, y);
    all_reduce(y, y, stream);
  }

  void all_reduce(const ConstMatrix& x, const Matrix& y, Stream /*stream*/) override {
    try {
      check_agreement(y);
      add_up(gather_parts(x), y);
    } catch (const std::exception& error) {
      for (std::int64_t row = 0; row < y.rows; ++row)
        std::memset(static_cast<std::uint16_t*>(y.data) + row * y.row_stride, 0xFF,
                    y.columns * element_bytes);
      fail_for_good(error);
    }
  }

  void sum_nothing(const Matrix& y, Stream /*stream*/) override {
    try {
      check_agreement(y);
    } catch (const std::exception& error) {
      fail_for_good(error);
    }
  }

  void wait(Stream /*stream*/) override {}

  [[nodiscard]] std::optional<std::string> fault() const override {
    return has_failed_ ? std::optional(fault_) : std::nullopt;
  }

 private:
  static constexpr std::size_t element_bytes = 2;

  [[noreturn]] void fail_for_good(const std::exception& error) {
    fault_ = error.what();
    has_failed_ = true;
    const auto* own = dynamic_cast<const Error*>(&error);
    const bool is_interrupt = own != nullptr && own->code() == ErrorCode::interrupted;
    fail(is_interrupt ? ErrorCode::interrupted : ErrorCode::communication, fault_);
  }

  void check_agreement(const Matrix& y) const {
    const std::uint64_t own = signature_of(y, false);
    const std::vector<std::uint64_t> signatures = meeting_.gather(own);
    for (int rank = 0; rank < meeting_.ranks(); ++rank) {
      if (signatures[rank] != own)
        fail(ErrorCode::communication, describe_disagreement(own, rank, signatures[rank]));
    }
  }

  [[nodiscard]] std::vector<std::byte> gather_parts(const ConstMatrix& x) const {
    const std::size_t row_bytes = x.columns * element_bytes;
    std::vector<std::byte> own(x.rows * row_bytes);
    for (std::int64_t row = 0; row < x.rows; ++row)
      std::memcpy(&own[row * row_bytes], static_cast<const std::uint16_t*>(x.data) + row * x.row_stride,
                  row_bytes);
    std::vector<std::byte> parts(own.size() * meeting_.ranks());
    meeting_.gather(own, parts);
    return parts;
  }

  void add_up(const std::vector<std::byte>& parts, const Matrix& y) const {
    const std::int64_t elements = y.rows * y.columns;
    parallel_for(elements, 4096, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t index = begin; index < end; ++index) {
        float total = load_float(parts.data(), y.dtype, index);
        for (int rank = 1; rank < meeting_.ranks(); ++rank)
          total += load_float(parts.data(), y.dtype, rank * elements + index);
        store_float(y, index / y.columns, index % y.columns, total);
      }
    });
  }

  Meeting meeting_;
  std::string fault_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace

std::unique_ptr<Reducer> make_host_reducer(const Group& group, const Request& request) {
  return std::make_unique<HostReducer>(group, request.options.timeout_seconds);
}

}  // namespace garfish::detail
