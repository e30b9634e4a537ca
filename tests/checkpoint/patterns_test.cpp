#include "checkpoint/patterns.hpp"

#include <array>
#include <random>

#include "support/scratch.hpp"

namespace garfish::detail {
namespace {

using ::testing::ElementsAre;
using testing::refuses;

const std::string name = "model.layers.12.mlp.up_proj";

TEST(Patterns, TakePythonsSyntax) {
  for (const char* regex :
       {R"(.*\.\d{1,2}\.\w{3}\.)", R"((?!.*down)(?=.*up)((?!head).)*$)", R"((\w{1,20}\.){4,}up)", "m{1,8000}",
        R"(.*up_proj\Z)", R"((?P<kind>[a-z]+)\..*?(?<=\.)mlp)", "(?i)MODEL", "^model.layers", "x?model"})
    EXPECT_TRUE(PatternList({{regex}}).any_matches(name)) << regex;
  for (const char* regex : {R"(.*\.\d{3}\.)", "layers", R"(model\.layers\.1\.)"})
    EXPECT_FALSE(PatternList({{regex}}).any_matches(name)) << regex;
}

TEST(Patterns, RefuseWhatIsNoRegularExpression) {
  for (const char* regex : {"a{99999999999999999999}", "[", "[\\", "\\", "(?", ")", "((a?){150}){150}"})
    EXPECT_THAT([&] { PatternList({{regex}}); }, refuses(ErrorCode::unsupported, "cannot read")) << regex;
}

TEST(Patterns, RefuseWhatWouldTakeTooMuch) {
  EXPECT_THAT([] { return PatternList({{R"((.?){2000}\s)"}}).matching(name); },
              refuses(ErrorCode::unsupported, "match limit exceeded"));
  EXPECT_THAT([] { PatternList(std::vector<Pattern>(5000, {"(.?){4000}"})); },
              refuses(ErrorCode::unsupported, "with the others it takes over"));
  EXPECT_THAT([] { PatternList(std::vector<Pattern>(100'001)); },
              refuses(ErrorCode::unsupported, "past the limit"));
  // Each stays under the limit for one name.
  const PatternList slow(std::vector<Pattern>(1000, {R"(.*.*.*.*\s)"}));
  EXPECT_THAT(
      [&] {
        for (int layer = 0; layer < 100'000; ++layer) static_cast<void>(slow.matching(name));
      },
      refuses(ErrorCode::unsupported, "use fewer or simpler ones"));
}

/// Trying each on every layer would pass the limit on the time many times over.
TEST(Patterns, MayBeOneForEachOfManyLayers) {
  constexpr std::size_t layers = 20'000;
  std::vector<Pattern> patterns;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    const std::array kinds{Pattern{concat(R"(^model\.layers\.)", layer, R"(\.mlp$)")},
                           Pattern{concat(".*layers.", layer, R"(\.mlp.*)")},
                           Pattern{concat("model.layers.", layer, ".m*"), Pattern::Syntax::glob},
                           Pattern::of_user(concat("layers.", layer))};
    patterns.push_back(kinds[layer % kinds.size()]);
  }
  const PatternList list(patterns);
  for (std::size_t layer = 0; layer < layers; ++layer)
    ASSERT_THAT(list.matching(concat("model.layers.", layer, ".mlp")), ElementsAre(layer));
}

/// A group around a regular expression hides its text from the index, and changes nothing else.
TEST(Patterns, TheIndexMissesNoMatch) {
  constexpr std::array pieces{"a",  "b",    ".",    R"(\.)", ".*", "a?", "b*",
                              "a+", "a{0}", "[ab]", "(a|b)", "|",  "$"};
  std::mt19937 random(1);
  std::vector<Pattern> plain;
  std::vector<Pattern> hidden;
  for (int count = 0; count < 500; ++count) {
    std::string regex;
    for (auto length = random() % 5; length > 0; --length) regex += pieces[random() % pieces.size()];
    plain.push_back({regex});
    hidden.push_back({"(" + regex + ")"});
  }
  const PatternList indexed(plain);
  const PatternList tried(hidden);
  for (int count = 0; count < 200; ++count) {
    std::string text;
    for (auto length = random() % 6; length > 0; --length) text += "ab."[random() % 3];
    ASSERT_EQ(indexed.matching(text), tried.matching(text)) << text;
  }
}

}  // namespace
}  // namespace garfish::detail
