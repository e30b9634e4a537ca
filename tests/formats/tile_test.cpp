#include "formats/formats.hpp"

#include <gtest/gtest.h>

#include <vector>

#include "core/random.hpp"

namespace garfish::detail {
namespace {

template <class Format>
class Tile : public ::testing::Test {};
using Formats = ::testing::Types<Int4, Int8, Fp4Codes>;
TYPED_TEST_SUITE(Tile, Formats, );

TYPED_TEST(Tile, EveryCodeIsReadBackFromItsPlace) {
  const auto code_at = [](TilePosition position) {
    return static_cast<int>(random_bits(1, position.channel * tile_inputs + position.input) &
                            ((1U << TypeParam::bits) - 1));
  };
  std::vector<std::uint32_t> tile(TypeParam::tile_words);
  for (int word = 0; word < TypeParam::tile_words; ++word) tile[word] = TypeParam::pack_word(word, code_at);

  for (int channel = 0; channel < tile_channels; ++channel) {
    for (int input = 0; input < tile_inputs; ++input) {
      ASSERT_EQ(TypeParam::code_at(tile.data(), {channel, input}), code_at({channel, input}));
    }
  }
}

}  // namespace
}  // namespace garfish::detail
