#include "checkpoint/model_folder.hpp"
#include "checkpoint/safetensors_writer.hpp"
#include "core/float16.hpp"
#include "core/sizes.hpp"
#include "files/atomic_output.hpp"
#include "garfish/diagnostics.hpp"
#include "garfish/model.hpp"

namespace garfish {
namespace detail {
namespace {

/// The proportions of Llama 3, with a small vocabulary.
struct SampleLlama {
  static constexpr std::int64_t vocabulary = 1024;
  static constexpr std::int64_t head_size = 64;
  static constexpr float weight_deviation = 0.02F;

  std::int64_t hidden;
  std::int64_t blocks;
  std::int64_t intermediate = round_up(hidden * 7 / 2, 128);
  std::int64_t heads = hidden / head_size;
  std::int64_t key_value_heads = heads % 4 == 0 ? heads / 4 : heads;

  [[nodiscard]] std::string config_text() const {
    std::string text = "{\n";
    for (const auto& [key, value] : {std::pair{"hidden_size", hidden},
                                     {"intermediate_size", intermediate},
                                     {"num_hidden_layers", blocks},
                                     {"num_attention_heads", heads},
                                     {"num_key_value_heads", key_value_heads},
                                     {"vocab_size", vocabulary}}) {
      text += concat("  \"", key, "\": ", value, ",\n");
    }
    return text + R"(  "architectures": ["LlamaForCausalLM"],
  "model_type": "llama",
  "tie_word_embeddings": false,
  "torch_dtype": "bfloat16"
}
)";
  }

  [[nodiscard]] std::vector<TensorHeader> tensors() const {
    std::vector<TensorHeader> result;
    const auto add = [&result](const std::string& module, const Shape& shape) {
      result.push_back({module + ".weight", stored_type(DType::bf16), shape});
    };
    add("model.embed_tokens", {vocabulary, hidden});
    add("model.norm", {hidden});
    add("lm_head", {vocabulary, hidden});
    for (std::int64_t index = 0; index < blocks; ++index) {
      const std::string block = concat("model.layers.", index, ".");
      add(block + "input_layernorm", {hidden});
      add(block + "self_attn.q_proj", {hidden, hidden});
      add(block + "self_attn.k_proj", {key_value_heads * head_size, hidden});
      add(block + "self_attn.v_proj", {key_value_heads * head_size, hidden});
      add(block + "self_attn.o_proj", {hidden, hidden});
      add(block + "post_attention_layernorm", {hidden});
      add(block + "mlp.gate_proj", {intermediate, hidden});
      add(block + "mlp.up_proj", {intermediate, hidden});
      add(block + "mlp.down_proj", {hidden, intermediate});
    }
    return result;
  }
};

}  // namespace
}  // namespace detail

void write_sample_model(const std::filesystem::path& output_folder, const SampleModelOptions& options) {
  using detail::SampleLlama;
  detail::require(options.hidden_size > 0 && options.hidden_size <= 16384 &&
                      options.hidden_size % SampleLlama::head_size == 0,
                  "the hidden size is ", options.hidden_size, " but must be a multiple of 64, up to 16384");
  detail::require(options.blocks >= 1 && options.blocks <= 1024, "the number of blocks is ", options.blocks,
                  " but must be from 1 to 1024");
  const SampleLlama model{.hidden = options.hidden_size, .blocks = options.blocks};
  detail::AtomicFolder output(output_folder, options.if_exists);
  output.add(detail::config_file_name).write(0, model.config_text());
  const std::vector<detail::TensorHeader> tensors = model.tensors();
  detail::SafetensorsWriter writer(output.add(detail::weights_file_name), tensors);
  output.check_replaceable();
  std::uint64_t seed = 0;
  for (const detail::TensorHeader& tensor : tensors) {
    // Norms keep these ones.
    std::vector values(tensor.byte_count() / sizeof(detail::BFloat16), detail::BFloat16::from(1.0F));
    const Matrix matrix(values.data(), DType::bf16, tensor.shape);
    if (tensor.shape.size() == 2) fill_random(matrix, SampleLlama::weight_deviation, ++seed);
    writer.write(tensor.name, matrix);
  }
  output.commit();
}

}  // namespace garfish
