#include "diagnostics/cold_copies.hpp"

#include <cstring>

#include "support/layers.hpp"

namespace garfish::testing {
namespace {

TEST(ColdCopies, EachCallOfASeriesHasAWholeCopyOfItsOwn) {
  const Weights weights = random_weights({Scheme::parse("bf16"), 512, 1024});
  constexpr std::int64_t calls = 259;
  const detail::ColdCopies copies(weights, DType::bf16, calls);
  ASSERT_LT(copies.fewest(), calls);
  EXPECT_EQ(copies.count(), calls);
  EXPECT_EQ(copies[calls].data(), copies[0].data());

  const std::size_t size = copies[0].size();
  for (std::int64_t call = 1; call < calls; ++call) {
    ASSERT_EQ(copies[call].data(), copies[call - 1].data() + size);
    ASSERT_EQ(std::memcmp(copies[call].data(), copies[0].data(), size), 0) << call;
  }
}

}  // namespace
}  // namespace garfish::testing
