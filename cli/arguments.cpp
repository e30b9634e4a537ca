#include "arguments.hpp"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <span>

#include "garfish/error.hpp"
#include "garfish/names.hpp"
#include "terminal.hpp"
#include "workloads.hpp"

namespace garfish::cli {
namespace {

template <class Value>
using Choices = std::vector<std::pair<std::string, Value>>;

/// An option whose value is one of the words of `choices`.
template <class Target, class Value>
void add_choice(CLI::App& app, const std::string& name, Target& target, const Choices<Value>& choices,
                const std::string& help) {
  std::string words;
  for (const auto& [word, value] : choices) words += (words.empty() ? "" : "|") + word;
  const auto choose = [=, &target](const std::string& word) {
    const auto choice = std::ranges::find(choices, word, &Choices<Value>::value_type::first);
    if (choice == choices.end()) throw UsageError(name + " is '" + word + "' but must be one of " + words);
    target = choice->second;
  };
  app.add_option(name)->description(help)->type_name(words)->each(choose);
}

/// Those enumerators, with their words among `names`.
template <class Enum>
Choices<Enum> named(std::span<const std::string_view> names, std::initializer_list<Enum> values) {
  Choices<Enum> choices;
  for (const Enum value : values) choices.emplace_back(names[static_cast<std::size_t>(value)], value);
  return choices;
}

/// For an option whose words the library reads, so that a wrong one is a usage error like any other.
template <class Parse>
auto accepted_by(Parse parse) {
  return [parse](const std::string& word) -> std::string {
    try {
      parse(word);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  };
}

template <class Target>
void add_dtype(CLI::App& app, Target& target, std::initializer_list<DType> dtypes, const std::string& help) {
  Choices<DType> choices;
  for (const DType dtype : dtypes) choices.emplace_back(name(dtype), dtype);
  add_choice(app, "--dtype", target, choices, help);
}

void add_output(CLI::App& app, Output& output, const std::string& kind, const std::string& help) {
  app.add_option("-o,--output", output.path, help)->required()->type_name(kind);
  app.add_flag("-f,--force", output.force, "Replace the output if it exists");
}

void add_checkpoint(CLI::App& app, std::string& checkpoint) {
  app.add_option("CKPT", checkpoint, "A checkpoint's folder, its safetensors file, or its name on the hub")
      ->required()
      ->type_name("");
}

void add_checkpoint_options(CLI::App& app, CheckpointOptions& options) {
  app.add_flag("--weight-only", options.weight_only,
               "Keep activations in 16 bits, whatever the checkpoint asks");
  app.add_flag("--fast-w4a8", options.fast_w4a8, "Run w4a8 layers as the less exact w4a8-fast");
}

void add_checkpoint(CLI::App& app, CheckpointChoice& checkpoint) {
  add_checkpoint(app, checkpoint.path);
  add_checkpoint_options(app, checkpoint.options);
}

void add_scheme(CLI::App& app, SchemeChoice& scheme, const std::string& names,
                std::initializer_list<InputRounding> roundings) {
  app.add_option("--scheme", scheme.name, "Of the weights (default w4a16)")
      ->check(accepted_by(Scheme::parse))
      ->type_name(names);
  // The library spells a whole row as 0, and other quantizers as -1.
  const Choices<std::int32_t> sizes{{"16", 16},
                                    {"32", 32},
                                    {"64", 64},
                                    {"128", 128},
                                    {"256", 256},
                                    {"row", Scheme::whole_row},
                                    {"0", Scheme::whole_row},
                                    {"-1", Scheme::whole_row}};
  add_choice(app, "--group-size", scheme.group_size, sizes, "Inputs that share a scale (default 128)");
  const Choices<ScaleSpan> spans{
      {"output", ScaleSpan::output}, {"block", ScaleSpan::block}, {"tensor", ScaleSpan::tensor}};
  add_choice(app, "--scale-per", scheme.scale_span, spans,
             "The FP8 weights that share a scale; a block is 128 x 128 (default output)");
  add_choice(app, "--input-rounding", scheme.input_rounding, named(input_rounding_names, roundings),
             "How FP8 activations are scaled (default: per group beside blocks, or per token)");
}

CLI::Option* add_tokens(CLI::App& app, std::vector<std::int64_t>& tokens) {
  return app.add_option("--m", tokens, "Numbers of tokens, such as 1,16,128")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(1, 1 << 20).description(""))
      ->type_name("LIST");
}

void add_repeatable(CLI::App& app, const std::string& name, std::vector<std::string>& values,
                    const std::string& kind, const std::string& help) {
  app.add_option(name, values, help + "; may be repeated")->allow_extra_args(false)->type_name(kind);
}

void add_options(CLI::App& app, OptionsChoice& options) {
  app.add_option("--cache", options.cache_file, "The tuning cache (default: GARFISH_CACHE, or the user's)")
      ->type_name("FILE");
  app.add_flag("--batch-invariant", options.given.batch_invariant, "Give a row the same bits in any batch");
  app.add_flag("--portable", options.given.portable, "Use the code that serves any GPU or CPU");
}

void add_workloads(CLI::App& app, WorkloadChoice& layers, const std::string& model_option) {
  app.add_option(
         model_option, layers.model,
         fmt::format("A checkpoint, or one of {} (default: the first)", fmt::join(model_names(), ", ")))
      ->type_name("MODEL");
  add_checkpoint_options(app, layers.checkpoint_options);
  add_repeatable(app, "--shape", layers.shapes, "NxK", "A layer with N outputs and K inputs");
  add_scheme(app, layers.scheme,
             "w4a16|w8a16|w4a8|w4a8-fast|fp8|fp8a16|nvfp4|nvfp4a16|mxfp4a16|f32|tf32|f16|bf16",
             {InputRounding::fp8_static, InputRounding::fp8_per_token, InputRounding::fp8_per_group,
              InputRounding::fp8_per_group_pow2});
  const auto zero_kinds = named(zero_kind_names, {ZeroKind::symmetric, ZeroKind::point, ZeroKind::offset});
  add_choice(app, "--zero-kind", layers.scheme.zero_kind, zero_kinds,
             "Of integer weights (default symmetric)");
  app.add_flag("--bias", layers.has_bias, "Give every layer a bias");
  app.add_flag("--pre-scale", layers.has_pre_scale, "Give every layer a pre-scale, in the activations' type");
  app.add_flag("--act-order", layers.has_input_order, "Shuffle the inputs among the groups");
  add_dtype(app, layers.dtype, {DType::f16, DType::bf16},
            "Of activations (default: that of dense weights, f16 beside f16 scales, or bf16)");
}

void describe(CLI::App& app, QuantizeCommand& command) {
  app.add_option("MODEL", command.model,
                 "A Hugging Face safetensors model: its folder, or its name on the hub")
      ->required()
      ->type_name("");
  add_output(app, command.output, "OUT_DIR", "The checkpoint's folder");
  add_scheme(app, command.scheme, "w4a16|w8a16|w4a8|fp8|fp8a16|nvfp4|nvfp4a16|mxfp4a16",
             {InputRounding::fp8_static, InputRounding::fp8_per_token, InputRounding::fp8_per_group});
  // CLI11 gives this for the option without a value, which an empty value must not pass for.
  static constexpr const char* no_file = "its own writing";
  const auto calibrate = [&app, &command](const std::string& file) {
    if (file.empty()) throw CLI::ValidationError("--calibrate", "the name of its text file is empty");
    if (file != no_file && app.count("MODEL") == 0)
      throw CLI::ValidationError("put MODEL before --calibrate, which takes the next word for its text file");
    command.calibrates = true;
    if (file != no_file) command.text_file = file;
  };
  app.add_option_function<std::string>("--calibrate", calibrate, "Lose less, by running the model on a text")
      ->expected(0, 1)
      ->default_str(no_file)
      ->type_name("[TEXT_FILE]");
  const auto methods =
      named(quantize_method_names, {QuantizeMethod::absmax, QuantizeMethod::minmax, QuantizeMethod::search});
  add_choice(app, "--method", command.method, methods, "How each group's range is chosen (default search)");
  add_choice(app, "--zero-kind", command.scheme.zero_kind,
             named(zero_kind_names, {ZeroKind::symmetric, ZeroKind::point}),
             "Of integer weights (default: point for minmax, and for w4a16 by search outside of experts)");
  add_repeatable(app, "--skip", command.skip, "PATTERN",
                 "Layers to leave dense, such as down_proj or layers.0");
  add_repeatable(app, "--include", command.include, "PATTERN",
                 "More layers to quantize, such as lm_head or vision_tower");
}

void describe(CLI::App& app, CompareCommand& command) {
  app.add_option("DENSE", command.dense, "A causal language model: its folder, or its name on the hub")
      ->required()
      ->type_name("");
  app.add_option("QUANTIZED", command.quantized, "A checkpoint of the same model")->required()->type_name("");
  app.add_option("--text", command.text_file, "What both predict (default: the dense model's own writing)")
      ->type_name("FILE");
  app.add_option("--windows", command.windows,
                 "Windows of 1024 tokens (default: up to 20 of a file, or else 4)")
      ->check(CLI::Range(1, 1 << 20).description(""))
      ->type_name("N");
}

void describe(CLI::App& app, InspectCommand& command) {
  add_checkpoint(app, command.checkpoint);
  app.add_flag("--json", command.json, "Print JSON instead of a table");
}

void describe(CLI::App& app, RunCommand& command) {
  add_checkpoint(app, command.checkpoint);
  app.add_option("--input", command.input,
                 "A safetensors file with a tensor L.x for each layer L to run, and for experts L.expert_ids "
                 "and L.expert_weights")
      ->required()
      ->type_name("FILE");
  add_output(app, command.output, "FILE", "The safetensors file for the tensors L.y");
  add_dtype(app, command.dtype, {DType::f16, DType::bf16},
            "Of x and y (default: that of x, or bf16 if x is F32)");
  add_options(app, command.options);
}

void describe(CLI::App& app, DequantizeCommand& command) {
  add_checkpoint(app, command.checkpoint);
  add_output(app, command.output, "FILE", "The safetensors file for the tensors L.weight");
  add_dtype(app, command.dtype, {DType::f32, DType::f16, DType::bf16}, "Of the weights (default f32)");
}

void describe(CLI::App& /*app*/, InfoCommand& /*command*/) {}

void describe(CLI::App& app, VerifyCommand& command) {
  add_checkpoint(app, command.checkpoint);
  add_tokens(app, command.tokens);
  add_dtype(app, command.dtype, {DType::f16, DType::bf16},
            "Of activations (default: f16 beside f16 scales, or bf16)");
  add_options(app, command.options);
  app.add_flag("--all-tactics", command.all_tactics,
               "Check every tactic, not only the one that would be chosen");
  app.add_option("--tp", command.ranks, "Also check that so many shards, cut either way, give the whole")
      ->check(CLI::Range(1, 1024).description(""))
      ->type_name("N");
}

void describe(CLI::App& app, BenchCommand& command) {
  add_workloads(app, command.layers, "--model");
  add_tokens(app, command.tokens);
  add_options(app, command.options);
  app.add_flag("--rounded-input", command.rounded_input, "Give x in FP8 or NVFP4 already");
  app.add_flag("--skewed-routing", command.skewed_routing,
               "Send half of the routes to a tenth of the experts");
  add_choice(app, "--only", command.only,
             Choices<Calls>{{"plain", Calls::plain}, {"chained", Calls::chained}},
             "Time only such calls, and not cuBLASLt");
  app.add_option("--ranks", command.ranks,
                 "Divide K among so many GPUs, or parts of one, and time the sum too")
      ->check(CLI::Range(1, 8).description(""))
      ->type_name("N")
      ->excludes("--only", "--rounded-input", "--skewed-routing");
  app.add_flag("--untuned", command.untuned, "Ignore the tuning cache")->excludes("--cache");
  app.add_flag("--json", command.json, "Print JSON instead of a table");
}

void describe(CLI::App& app, TuneCommand& command) {
  add_workloads(app, command.layers, "CKPT,--model");
  app.add_option("--max-m", command.max_tokens, "The most tokens (default 8192 on a GPU, 64 on a CPU)")
      ->check(CLI::Range(1, 1 << 16).description(""))
      ->type_name("M");
  add_tokens(app, command.tokens)->excludes("--max-m");
  app.add_option("--budget", command.budget_seconds, "Time for all shapes together (default 5 for each)")
      ->check([](const std::string& text) {
        const double seconds = std::strtod(text.c_str(), nullptr);
        return std::isfinite(seconds) && seconds >= 0 ? "" : "must be a number of seconds, 0 or more";
      })
      ->type_name("SECONDS");
  add_options(app, command.options);
  app.add_flag_callback(
      "--plain", [&command] { command.options.given.dependent_launch = false; },
      "Tune for calls without dependent launch");
  app.add_flag("--retune", command.retune, "Time again what the cache already has");
  app.add_flag("--verbose", command.verbose, "List every candidate");
}

void describe(CLI::App& app, SampleModelCommand& command) {
  add_output(app, command.output, "DIR", "The model's folder");
  app.add_option("--hidden-size", command.options.hidden_size, "A multiple of 64")->capture_default_str();
  app.add_option("--blocks", command.options.blocks, "Decoder blocks")->capture_default_str();
}

template <class Specific>
void add_command(CLI::App& program, Arguments& arguments, const std::string& name, const std::string& help) {
  CLI::App& app = *program.add_subcommand(name, help);
  const auto command = std::make_shared<Specific>();
  describe(app, *command);
  app.fallthrough();
  app.footer("Every command also takes --device cpu|cuda[:i] and --threads N.");
  app.callback([&arguments, command] { arguments.command = *command; });
}

}  // namespace

std::optional<Arguments> parse_arguments(int count, const char* const* values) {
  Arguments arguments;
  CLI::App program("Quantizes and runs the linear layers of language models.", "garfish");
  program.set_version_flag("--version", std::string("garfish ") + version());
  program.add_option("--device", arguments.device, "Where to work (default: the GPU if there is one)")
      ->check(accepted_by(Device::parse))
      ->type_name("cpu|cuda[:i]");
  program.add_option("--threads", arguments.threads, "CPU threads (default: one for each core)")
      ->check(CLI::Range(1, 1024).description(""))
      ->type_name("N");
  program.require_subcommand(0, 1);
  add_command<QuantizeCommand>(program, arguments, "quantize",
                               "Write a model as a compressed-tensors checkpoint");
  add_command<CompareCommand>(program, arguments, "compare", "Measure what a model lost by quantization");
  add_command<InspectCommand>(program, arguments, "inspect",
                              "List a checkpoint's layers, and what is unsupported");
  add_command<RunCommand>(program, arguments, "run", "Apply a checkpoint's layers to inputs from a file");
  add_command<DequantizeCommand>(program, arguments, "dequantize",
                                 "Write a checkpoint's linear layers as dense weights");
  add_command<InfoCommand>(program, arguments, "info",
                           "List the back ends, GPUs and libraries that were found");
  add_command<VerifyCommand>(program, arguments, "verify",
                             "Check a checkpoint's layers against the float64 reference");
  add_command<BenchCommand>(program, arguments, "bench",
                            "Time layers beside cuBLASLt and the hardware's floor");
  add_command<TuneCommand>(program, arguments, "tune",
                           "Find the fastest tactics by timing them, and remember them");
  add_command<SampleModelCommand>(program, arguments, "sample-model",
                                  "Write a small Llama model with random weights");
  try {
    program.parse(count, values);
  } catch (const CLI::Success& request) {
    program.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  if (program.get_subcommands().empty()) throw UsageError("a command is required");
  return arguments;
}

}  // namespace garfish::cli
