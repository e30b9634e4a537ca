#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace garfish::cli {

struct Shape {
  std::int64_t outputs;
  std::int64_t inputs;
};

/// The four linear layers of one block, with q, k and v fused, and gate and up.
struct Model {
  std::string_view name;
  std::array<Shape, 4> layers;
  bool has_bias = false;
};

/// benchmarks/models.py reads this table too.
inline constexpr std::array models{
    Model{"llama3-8b", {{{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}}}},
    Model{"llama3-70b", {{{10240, 8192}, {8192, 8192}, {57344, 8192}, {8192, 28672}}}},
    Model{"llama3-70b-tp8", {{{1280, 8192}, {8192, 1024}, {7168, 8192}, {8192, 3584}}}},
    Model{"llama3.2-1b", {{{3072, 2048}, {2048, 2048}, {16384, 2048}, {2048, 8192}}}},
    Model{"qwen2.5-7b", {{{4608, 3584}, {3584, 3584}, {37888, 3584}, {3584, 18944}}}},
    Model{"qwen3-4b", {{{6144, 2560}, {2560, 4096}, {19456, 2560}, {2560, 9728}}}},
    Model{"qwen3-32b", {{{10240, 5120}, {5120, 8192}, {51200, 5120}, {5120, 25600}}}},
    Model{"gemma2-9b", {{{8192, 3584}, {3584, 4096}, {28672, 3584}, {3584, 14336}}}},
    Model{"gemma3-27b", {{{8192, 5376}, {5376, 4096}, {43008, 5376}, {5376, 21504}}}},
    Model{"phi-4", {{{7680, 5120}, {5120, 5120}, {35840, 5120}, {5120, 17920}}}},
    Model{"mistral-small-24b", {{{6144, 5120}, {5120, 4096}, {65536, 5120}, {5120, 32768}}}},
    Model{"bert-base", {{{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}}}, true},
    Model{"bert-large", {{{3072, 1024}, {1024, 1024}, {4096, 1024}, {1024, 4096}}}, true}};

}  // namespace garfish::cli
