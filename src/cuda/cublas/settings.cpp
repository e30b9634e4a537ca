#include "cuda/cublas/settings.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <sstream>

#include "cuda/cublas/library.hpp"

namespace garfish::detail::gpu {
namespace {

using Algorithm = cublasLtMatmulAlgo_t;

struct Attribute {
  std::string_view word;
  cublasLtMatmulAlgoConfigAttributes_t id;
  std::size_t size = sizeof(int);  ///< A smaller attribute is kept in the low bytes of an int.
};

/// In the order of a setting's values. The last two are one value, since neither can change alone.
constexpr std::array attributes{Attribute{"tile", CUBLASLT_ALGO_CONFIG_TILE_ID},
                                Attribute{"stages", CUBLASLT_ALGO_CONFIG_STAGES_ID},
                                Attribute{"cluster", CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2},
                                Attribute{"inner", CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2},
                                Attribute{"option", CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION},
                                Attribute{"swizzle", CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING},
                                Attribute{"split", CUBLASLT_ALGO_CONFIG_SPLITK_NUM},
                                Attribute{"reduction", CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME}};
using AttributeValues = std::array<int, attributes.size()>;

constexpr int join_split(int split, int reduction) {
  return split << 3 | (reduction & CUBLASLT_REDUCTION_SCHEME_MASK);
}

Setting setting_of(int id, const AttributeValues& values) {
  Setting setting{id, {values.begin(), values.end() - 1}};
  setting.values.back() = join_split(setting.values.back(), values.back());
  return setting;
}

AttributeValues values_of(const Setting& setting) {
  AttributeValues values{};
  std::ranges::copy(setting.values, values.begin());
  values[values.size() - 2] = setting.values.back() >> 3;
  values.back() = setting.values.back() & CUBLASLT_REDUCTION_SCHEME_MASK;
  return values;
}

int read(const Algorithm& algorithm, const Attribute& attribute) {
  int value = 0;
  std::size_t written = 0;
  check(cublas().get_setting(&algorithm, attribute.id, &value, attribute.size, &written),
        "describe an algorithm");
  return value;
}

template <class Value = int>
Value capability(const Algorithm& algorithm, cublasLtMatmulAlgoCapAttributes_t attribute) {
  Value value = 0;
  std::size_t written = 0;
  check(cublas().get_capability(&algorithm, attribute, &value, sizeof value, &written),
        "describe an algorithm");
  return value;
}

/// If the algorithm lists none, this gives 0, cuBLASLt's id for "undefined".
std::vector<int> listed_ids(const Algorithm& algorithm, cublasLtMatmulAlgoCapAttributes_t attribute) {
  std::size_t bytes = 0;
  check(cublas().get_capability(&algorithm, attribute, nullptr, 0, &bytes), "describe an algorithm");
  if (bytes == 0) return {0};
  std::vector<int> ids(bytes / sizeof(int));
  check(cublas().get_capability(&algorithm, attribute, ids.data(), bytes, &bytes), "describe an algorithm");
  std::ranges::sort(ids);
  return ids;
}

std::vector<int> up_to(int last) {
  std::vector<int> values(static_cast<std::size_t>(std::max(last, 0)) + 1);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

std::vector<int> splits_of(const Algorithm& algorithm, std::uint32_t allowed_schemes) {
  std::vector<int> values{join_split(1, CUBLASLT_REDUCTION_SCHEME_NONE)};
  if (capability(algorithm, CUBLASLT_ALGO_CAP_SPLITK_SUPPORT) == 0) return values;
  const std::uint32_t schemes =
      allowed_schemes & capability<std::uint32_t>(algorithm, CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK);
  for (const int split : {2, 3, 4, 5, 6, 8, 12, 16, 32}) {
    for (const int scheme : {1, 2, 4}) {
      if ((schemes & scheme) != 0) values.push_back(join_split(split, scheme));
    }
  }
  return values;
}

std::uint64_t numerics_of(const Algorithm& algorithm) {
  return capability<std::uint64_t>(algorithm, CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS);
}

bool uses_tensor_cores(const Algorithm& algorithm) {
  return (numerics_of(algorithm) & CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK) != 0;
}

bool takes_our_alignment(const Algorithm& algorithm) {
  constexpr std::array operands{
      CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_B_BYTES,
      CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_C_BYTES, CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_D_BYTES};
  return std::ranges::all_of(operands, [&](auto operand) {
    return capability<std::uint32_t>(algorithm, operand) <= cublas_alignment;
  });
}

}  // namespace

std::string describe_cublas_setting(const Setting& setting) {
  std::string words = concat("cuBLASLt algorithm ", setting.algorithm);
  const AttributeValues values = values_of(setting);
  for (std::size_t index = 0; index < attributes.size(); ++index)
    words += concat(", ", attributes[index].word, " ", values[index]);
  return words;
}

std::optional<Setting> parse_cublas_setting(const std::string& words) {
  std::istringstream stream(words);
  stream.imbue(std::locale::classic());
  std::string word;
  int id = 0;
  AttributeValues values{};
  stream >> word >> word >> id;
  for (int& value : values) stream >> word >> word >> value;
  const Setting setting = setting_of(id, values);
  return describe_cublas_setting(setting) == words ? std::optional(setting) : std::nullopt;
}

std::vector<Setting> CublasSettings::suggestions() const {
  std::array<cublasLtMatmulHeuristicResult_t, 16> results{};
  std::vector<Setting> settings;
  CublasProduct product(handle_, shape_);
  for (const cublasLtMatmulHeuristicResult_t& result : product.suggest(results)) {
    AttributeValues values{};
    std::ranges::transform(attributes, values.begin(),
                           [&](const Attribute& attribute) { return read(result.algo, attribute); });
    settings.push_back(setting_of(read(result.algo, {"", CUBLASLT_ALGO_CONFIG_ID}), values));
  }
  return settings;
}

SettingSpace CublasSettings::space() const {
  const cudaDataType in = CublasProduct::data_type(shape_.input_dtype);
  const cudaDataType out = CublasProduct::data_type(shape_.output_dtype);
  std::array<int, 256> ids{};
  int count = 0;
  check(cublas().algorithm_ids(handle_, CublasProduct::compute_type(shape_), CUDA_R_32F, in, in, out, out,
                               ids.size(), ids.data(), &count),
        "list its algorithms");
  // For many tokens, algorithms without tensor cores are tens of times slower, and one call could use up the
  // tuning budget.
  const bool needs_tensor_cores =
      shape_.tokens > 16 && (shape_.input_dtype != DType::f32 || shape_.allows_tf32);

  SettingSpace space;
  for (const int id : std::span(ids).first(static_cast<std::size_t>(count))) {
    const std::optional<Algorithm> algorithm = start(id);
    if (!algorithm || (needs_tensor_cores && !uses_tensor_cores(*algorithm))) continue;
    // No capability lists cluster shapes or inner shapes; `build` refuses those that an algorithm lacks.
    const bool has_shapes = uses_tensor_cores(*algorithm);
    space[id] = {listed_ids(*algorithm, CUBLASLT_ALGO_CAP_TILE_IDS),
                 listed_ids(*algorithm, CUBLASLT_ALGO_CAP_STAGES_IDS),
                 up_to(has_shapes ? CUBLASLT_CLUSTER_SHAPE_END - 1 : 0),
                 up_to(has_shapes ? CUBLASLT_MATMUL_INNER_SHAPE_END - 1 : 0),
                 up_to(capability(*algorithm, CUBLASLT_ALGO_CAP_CUSTOM_OPTION_MAX)),
                 up_to(capability(*algorithm, CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT)),
                 splits_of(*algorithm, CublasProduct::reduction_schemes(shape_))};
  }
  return space;
}

std::optional<Algorithm> CublasSettings::build(const Setting& setting) const {
  const AttributeValues values = values_of(setting);
  std::optional<Algorithm> algorithm = start(setting.algorithm);
  if (!algorithm || (values.back() & ~CublasProduct::reduction_schemes(shape_)) != 0) return std::nullopt;
  for (std::size_t index = 0; index < attributes.size(); ++index) {
    const Attribute& attribute = attributes[index];
    if (cublas().set_setting(&*algorithm, attribute.id, &values[index], attribute.size) !=
        CUBLAS_STATUS_SUCCESS)
      return std::nullopt;
  }
  return CublasProduct(handle_, shape_).accepts(*algorithm) ? algorithm : std::nullopt;
}

std::optional<Algorithm> CublasSettings::start(int id) const {
  const cudaDataType in = CublasProduct::data_type(shape_.input_dtype);
  const cudaDataType out = CublasProduct::data_type(shape_.output_dtype);
  Algorithm algorithm{};
  const bool exists = cublas().init_algorithm(handle_, CublasProduct::compute_type(shape_), CUDA_R_32F, in,
                                              in, out, out, id, &algorithm) == CUBLAS_STATUS_SUCCESS;
  if (!exists || (numerics_of(algorithm) & CublasProduct::inexact_numerics(shape_)) != 0 ||
      !takes_our_alignment(algorithm))
    return std::nullopt;
  return algorithm;
}

}  // namespace garfish::detail::gpu
