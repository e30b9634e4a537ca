#include "garfish/tensor_file.hpp"

#include <array>
#include <random>

#include "core/elements.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

using detail::concat;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::string file_bytes(const std::string& header, std::string_view data = "") {
  std::string length(8, '\0');
  detail::store<std::uint64_t>(length.data(), 0, header.size());
  return concat(length, header, data);
}

std::string entry(std::string_view name, std::string_view type, std::string_view shape,
                  std::string_view offsets) {
  return concat("\"", name, R"(":{"dtype":")", type, R"(","shape":[)", shape, R"(],"data_offsets":[)",
                offsets, "]}");
}

std::string header(const std::string& first, const std::string& second = "") {
  return concat("{", first, second.empty() ? "" : ",", second, "}");
}

class TensorFiles : public ScratchTest {
 protected:
  [[nodiscard]] auto opening(const std::string& bytes) const {
    write("file", bytes);
    return [this] { TensorFile::open(path("file")); };
  }
};

TEST_F(TensorFiles, ReadsUnalignedTensorsInAnyOrder) {
  write("file",
        file_bytes(header(entry("a.10", "BF16", "1,1,2", "1,5"), entry("a.9", "U8", "", "0,1")) + "  ",
                   "\x07\x80\x3F\x20\xC0"));
  const Tensor tensor = TensorFile::open(path("file")).read("a.10");
  EXPECT_THAT(tensor.shape, ElementsAre(1, 1, 2));
  EXPECT_EQ(detail::load_float(tensor.matrix, 0, 0), 1.0F);
  EXPECT_EQ(detail::load_float(tensor.matrix, 0, 1), -2.5F);

  const TensorFile file = TensorFile::open(path("file"));
  EXPECT_THAT(file.names(), ElementsAre("a.9", "a.10"));
  EXPECT_THAT([&] { return file.read("a.9"); }, refuses(ErrorCode::unsupported, "'a.9' is U8"));
  EXPECT_THAT([&] { return file.read("b"); }, refuses(ErrorCode::invalid_file, "lacks the tensor 'b'"));
}

TEST_F(TensorFiles, PassesOverMetadataEmptyTensorsAndRareTypes) {
  std::string entries = concat(R"("__metadata__":{"format":"pt"},)", entry("empty", "F32", "3,0", "0,0"));
  int end = 0;
  for (const auto& [type, bytes] : {std::pair{"F4", 2},
                                    {"F6_E2M3", 3},
                                    {"F6_E3M2", 3},
                                    {"BOOL", 4},
                                    {"F8_E4M3FNUZ", 4},
                                    {"F8_E5M2FNUZ", 4},
                                    {"U16", 8},
                                    {"C64", 32}}) {
    entries += concat(",", entry(type, type, "4", concat(end, ",", end + bytes)));
    end += bytes;
  }
  write("file", file_bytes(header(entries, entry("x", "BF16", "", concat(end, ",", end + 2))),
                           std::string(end, '\0') + "\x20\xC0"));
  const TensorFile file = TensorFile::open(path("file"));
  EXPECT_EQ(file.names().size(), 10);
  EXPECT_THAT(file.read("empty").shape, ElementsAre(3, 0));
  EXPECT_EQ(detail::load_float(file.read("x").matrix, 0, 0), -2.5F);
}

TEST_F(TensorFiles, ReadsPastFourGigabytes) {
  const std::string start = file_bytes(header(entry("hole", "U8", "5000000000", "0,5000000000"),
                                              entry("x", "F32", "", "5000000000,5000000004")));
  std::ofstream stream(path("file"), std::ios::binary);
  (stream << start).seekp(5'000'000'000, std::ios::cur).write("\0\0\x40\x40", 4).flush();
  EXPECT_EQ(detail::load_float(TensorFile::open(path("file")).read("x").matrix, 0, 0), 3.0F);
}

TEST_F(TensorFiles, RefusesDamagedFiles) {
  const auto four_bytes_with = [](const std::string& first, const std::string& second = "") {
    return file_bytes(header(first, second), "1234");
  };
  const std::string whole = entry("a", "F32", "1", "0,4");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is truncated"},
      {"<!DOCTYPE html><html>", "is not a safetensors file"},
      {four_bytes_with(whole).substr(0, 20), "is truncated"},
      {file_bytes(header(whole), "123"), "is truncated"},
      {file_bytes(header(whole), "12345"), "1 bytes after its last tensor"},
      {four_bytes_with("\"\xFF\":1"), "is not valid UTF-8 JSON"},
      {four_bytes_with(whole, whole), "the key 'a' twice"},
      {four_bytes_with(whole, entry("b", "F16", "1", "2,4")), "'b' overlaps"},
      {four_bytes_with(entry("a", "F16", "1", "2,4")), "'a' follows a gap"},
      {four_bytes_with(entry("a", "F32", "2", "0,4")), "do not span the 8 bytes"},
      {four_bytes_with(entry("a", "F32", "1", "-4,0")), "do not span"},
      {four_bytes_with(entry("a", "F32", "1", "4")), "do not span"},
      {four_bytes_with(entry("a", "F32", "1", "9223372036854775803,9223372036854775807")), "do not span"},
      {four_bytes_with(entry("a", "F32", "1", "0,18446744073709551615")), "must be an integer"},
      {four_bytes_with(entry("a", "F32", "1.0", "0,4")), "must be an integer"},
      {four_bytes_with(entry("a", "F32", "-1,-1", "0,4")), "negative dimension"},
      {four_bytes_with(entry("a", "F32", "4611686018427387905", "0,4")), "overflows"},
      {four_bytes_with(entry("a", "F32", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1", "0,4")),
       "more than 16 dimensions"},
      {four_bytes_with(entry(std::string(1025, 'a'), "F32", "1", "0,4")), "limit of 1024 bytes"},
      {four_bytes_with(entry("a", "F4", "9", "0,4")), "does not fill whole bytes"},
      {four_bytes_with(entry("a\\n", "F33", "1", "0,4")), "'a\\x0a' is invalid: the type 'F33' is unknown"},
      {four_bytes_with(R"("a":{"dtype":"F32","data_offsets":[0,4]})"), "'a.shape' is missing"},
      {four_bytes_with(R"("a":7)"), "'a' must be an object"}};
  for (const auto& [bytes, cause] : cases)
    EXPECT_THAT(opening(bytes), refuses(ErrorCode::invalid_file, cause));
}

TEST_F(TensorFiles, RefusesHeadersPastTheLimits) {
  EXPECT_THAT(opening(std::string(8, '\xFF') + "{}"), refuses(ErrorCode::unsupported, "limit of 100000000"));
  EXPECT_THAT(opening(file_bytes("{\"a\":" + std::string(1'000'000, '['))),
              refuses(ErrorCode::unsupported, "64 deep"));
}

TEST_F(TensorFiles, ChangedBytesGiveAnErrorOrTensorsThatFillTheFile) {
  const std::string good =
      file_bytes(header(entry("a", "F16", "2,1", "4,8"), entry("b", "F32", "", "0,4")), "12345678");
  constexpr std::string_view likely = "0123456789-,[]{}\"\x80";
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string bytes = good;
    bytes[random() % bytes.size()] = likely[random() % likely.size()];
    write("file", bytes);
    try {
      const TensorFile file = TensorFile::open(path("file"));
      std::size_t total = 0;
      for (const std::string& name : file.names()) total += detail::extent_bytes(file.read(name).matrix);
      EXPECT_EQ(total, 8);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

TEST_F(TensorFiles, NoticesTruncationAfterOpening) {
  write("file", file_bytes(header(entry("a", "F32", "1", "0,4")), "1234"));
  const TensorFile file = TensorFile::open(path("file"));
  write("file", "");
  EXPECT_THAT([&] { return file.read("a"); }, refuses(ErrorCode::io, "truncated while in use"));
}

class TensorFileWriting : public ScratchTest {
 protected:
  std::array<float, 6> values{1, 2, 3, 4, 5, 6};
  ConstMatrix matrix{values.data(), DType::f32, {2, 3}};
  std::vector<TensorSpec> just_x{{"x", DType::f32, {2, 1, 3}}};
};

TEST_F(TensorFileWriting, AppearsOnlyWhenCommittedAndIsAligned) {
  TensorFileWriter writer(path("file"),
                          {{"\"odd\"", DType::f16, {}}, just_x[0], {"none", DType::bf16, {0, 3}}});
  writer.write("x", matrix);
  writer.write("none", ConstMatrix(nullptr, DType::bf16, {0, 3}));
  EXPECT_THAT([&] { writer.commit(); },
              refuses(ErrorCode::invalid_argument, "'\"odd\"' has not been written"));
  writer.write("\"odd\"", ConstMatrix(values.data(), DType::f16, {1}));
  EXPECT_THAT(listing(), IsEmpty());
  writer.commit();
  EXPECT_THAT(listing(), ElementsAre("file"));
  EXPECT_THAT([&] { writer.write("x", matrix); }, refuses(ErrorCode::invalid_argument, "committed already"));

  const TensorFile file = TensorFile::open(path("file"));
  const Tensor x = file.read("x");
  EXPECT_THAT(x.shape, ElementsAre(2, 1, 3));
  ASSERT_TRUE(detail::is_aligned(x.matrix.data, sizeof(float)));
  EXPECT_EQ(detail::load<decltype(values)>(x.matrix.data), values);
  EXPECT_THAT(file.read("none").shape, ElementsAre(0, 3));
}

TEST_F(TensorFileWriting, RefusesWhatWasNotDeclared) {
  TensorFileWriter writer(path("file"), just_x);
  const auto expect_refusal = [&](const char* name, const ConstMatrix& given, const char* cause) {
    EXPECT_THAT([&] { writer.write(name, given); }, refuses(ErrorCode::invalid_argument, cause));
  };
  expect_refusal("y", matrix, "was not declared");
  expect_refusal("x", matrix.transposed(), "must be contiguous");
  expect_refusal("x", {values.data(), DType::f32, {5}}, "with 24 bytes, not 20");
  expect_refusal("x", {values.data(), DType::f16, {12}}, "declared as F32");
  EXPECT_THAT([&] { return TensorFileWriter(path("file"), {just_x[0], just_x[0]}); },
              refuses(ErrorCode::invalid_argument, "'x' is taken"));
}

TEST_F(TensorFileWriting, SparesAFileThatAppearsMeanwhile) {
  TensorFileWriter writer(path("file"), just_x);
  writer.write("x", matrix);
  write("file", "someone else's");
  EXPECT_THAT([&] { writer.commit(); }, refuses(ErrorCode::io, "exists already"));
  EXPECT_EQ(read("file"), "someone else's");
  EXPECT_THAT(listing(), ElementsAre("file"));
}

TEST_F(TensorFileWriting, CopiesAFileThatCannotBeLinked) {
  // What File::unnamed makes where there is no O_TMPFILE.
  write("temporary", "contents");
  const detail::File file = detail::File::open(path("temporary"));
  remove(path("temporary"));
  file.name_as(path("file"));
  EXPECT_EQ(read("file"), "contents");
}

}  // namespace
}  // namespace garfish::testing
