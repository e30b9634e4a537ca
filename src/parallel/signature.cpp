#include "parallel/signature.hpp"

#include <bit>

#include "core/errors.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {
namespace {

struct Fields {
  std::uint64_t epoch : 16;
  std::uint64_t rows : 21;
  std::uint64_t columns : 25;
  std::uint64_t is_f16 : 1;
  std::uint64_t in_two_shots : 1;
};

constexpr std::int64_t rows_mask = 2 * max_summed_tokens - 1;
constexpr std::int64_t columns_mask = 2 * max_layer_dimension - 1;

std::string describe(std::uint64_t signature) {
  const auto fields = std::bit_cast<Fields>(signature);
  return concat("[", std::uint64_t{fields.rows}, ", ", std::uint64_t{fields.columns}, "] of ",
                fields.is_f16 != 0 ? "f16" : "bf16");
}

}  // namespace

std::uint64_t signature_of(const ConstMatrix& y, bool in_two_shots) {
  return std::bit_cast<std::uint64_t>(Fields{.epoch = 0,
                                             .rows = static_cast<std::uint64_t>(y.rows) & rows_mask,
                                             .columns = static_cast<std::uint64_t>(y.columns) & columns_mask,
                                             .is_f16 = y.dtype == DType::f16 ? 1U : 0U,
                                             .in_two_shots = in_two_shots ? 1U : 0U});
}

std::string describe_disagreement(std::uint64_t own, int other_rank, std::uint64_t other) {
  return concat("this rank summed ", describe(own), " while rank ", other_rank, " summed ", describe(other));
}

}  // namespace garfish::detail
