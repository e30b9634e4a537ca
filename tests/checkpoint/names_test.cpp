#include "checkpoint/names.hpp"

#include "support/scratch.hpp"

namespace garfish::detail {
namespace {

TEST(RegexPattern, TakesRepeatsAndLookaheads) {
  const std::string name = "model.layers.12.mlp.up_proj";
  for (const char* pattern :
       {R"(re:.*\.\d{1,2}\.\w{3}\.)", R"(re:(?!.*down)(?=.*up)((?!head).)*$)", R"(re:(\w{1,20}\.){4,}up)",
        R"(re:(?![(?!]|\(?!)m)", R"(re:[{9999}[:alpha:]]{5})", "re:m{1,8000}"})
    EXPECT_TRUE(regex_pattern(pattern)(name)) << pattern;
  EXPECT_FALSE(regex_pattern(R"(re:.*\.\d{3}\.)")(name));
}

TEST(RegexPattern, RefusesWhatWouldOverflowOrHangTheMatcher) {
  const std::pair<std::string, std::string> cases[] = {
      {"re:a{99999999999999999999}", "longer than the limit"},
      {"re:a{4294967297}", "longer than the limit"},
      {"re:((?=.*).?){5000}x", "longer than the limit"},
      {"re:((a?){150}){150}", "longer than the limit"},
      {"re:a{150}*{150}", "longer than the limit"},
      {R"(re:(a)\99999999999999999999)", R"(the escape \9 is not supported)"},
      {"re:(?=.*(?=.*(?=.*x)))", "it nests lookaheads"},
      {R"(re:(?![[:alpha:])\])]\)(a|(?!b))))", "it nests lookaheads"}};
  for (const auto& [pattern, cause] : cases)
    EXPECT_THAT([&] { regex_pattern(pattern); }, testing::refuses(ErrorCode::unsupported, cause)) << pattern;
}

TEST(RegexPattern, RefusesWhatIsCutShort) {
  for (const char* pattern : {"re:a{", "re:a{1,", "re:[", "re:[[:", "re:[\\", "re:\\", "re:(?", "re:)"})
    EXPECT_THAT([&] { regex_pattern(pattern); }, testing::refuses(ErrorCode::unsupported, "cannot read"));
}

}  // namespace
}  // namespace garfish::detail
