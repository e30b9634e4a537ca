#include "checkpoint/qweight.hpp"

#include <algorithm>

#include "checkpoint/settings.hpp"
#include "core/elements.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"

namespace garfish::detail::qweight {
namespace {

/// The fields of a 32-bit word.
struct Fields {
  int bits;

  [[nodiscard]] int count() const { return 32 / bits; }
  [[nodiscard]] std::uint32_t mask() const { return (1U << bits) - 1; }
  [[nodiscard]] std::uint32_t ones() const { return ~0U / mask(); }
  [[nodiscard]] std::uint32_t middles() const { return ones() << (bits - 1); }
};

Fields fields_of(const ImportedLayer& layer) {
  return {layer.scheme.weight_bits()};
}

Shape zeros_shape(const ImportedLayer& layer) {
  return {layer.groups, ceil_div(layer.outputs, fields_of(layer).count())};
}

ImportedLayer describe_layer(LayerTensors& tensors, Packing packing, const Scheme& scheme) {
  const std::int64_t rows = tensors.take_matrix("qweight").shape[0];
  return {tensors, scheme, tensors.take_matrix("scales").shape[1],
          packing == Packing::awq ? rows : rows * Fields{scheme.weight_bits()}.count()};
}

bool fits(LayerTensors& tensors, Packing packing, const LayerSettings& settings) {
  return zeros_shape(describe_layer(tensors, packing, settings.scheme)) == tensors.take("qzeros").shape;
}

/// Widths and group sizes are powers of two, so no two that fit the same shapes mean different weights. That
/// is why the order of a config's rules, which transformers loses when it saves them, does not matter.
LayerSettings pick_settings(LayerTensors& tensors, Packing packing,
                            const std::vector<LayerSettings>& candidates) {
  std::optional<LayerSettings> picked;
  for (const LayerSettings& settings : candidates) {
    if (!fits(tensors, packing, settings)) continue;
    if (!picked) picked = settings;
    if (picked->symmetric != settings.symmetric) picked->symmetric.reset();
    picked->needs_group_indices = picked->needs_group_indices || settings.needs_group_indices;
  }
  return picked.value_or(candidates.front());
}

/// Puts the fields of an AWQ word in the order of their outputs, which takes its two halves in turn. Swapping
/// the middle bytes, and then the middle fields of each half, does that.
constexpr std::uint32_t in_output_order(std::uint32_t word) {
  word = (word & 0xFF0000FFU) | (word & 0x0000FF00U) << 8 | (word >> 8 & 0x0000FF00U);
  return (word & 0xF00FF00FU) | (word & 0x00F000F0U) << 4 | (word >> 4 & 0x00F000F0U);
}
static_assert(in_output_order(0x75316420) == 0x76543210);

void reorder_words(const std::byte* from, std::byte* to, std::int64_t begin, std::int64_t end) {
  for (std::int64_t word = begin; word < end; ++word)
    store(to, word, in_output_order(load<std::uint32_t>(from, word)));
}

Part read_awq_codes(const StoredTensor& stored) {
  const std::shared_ptr<const std::byte> words = stored.map();
  const Buffer codes(stored.byte_count(), Device::cpu());
  start_cpu_threads();
  parallel_for(stored.shape[0] * stored.shape[1], 1 << 14, [&](std::int64_t begin, std::int64_t end) {
    reorder_words(words.get(), codes.data(), begin, end);
  });
  return part_in(codes, DType::uint4, stored.shape[0], stored.shape[1] * 8).transposed();
}

PartReader take_codes(LayerTensors& tensors, Packing packing, const ImportedLayer& layer) {
  const int count = fields_of(layer).count();
  if (packing == Packing::awq) {
    if (count != 8)
      fail(ErrorCode::unsupported, tensors.subject(), " has 8 bits in AWQ's packing, which is not supported");
    const StoredTensor& stored = tensors.take("qweight", "I32", {layer.inputs, layer.outputs / count});
    return [&stored] { return read_awq_codes(stored); };
  }
  const StoredTensor& stored = tensors.take("qweight", "I32", {layer.inputs / count, layer.outputs});
  return [&stored, dtype = layer.scheme.dtype(), outputs = layer.outputs, inputs = layer.inputs] {
    return transposed_copy(stored, dtype, outputs, inputs);
  };
}

/// The word that a tensor holds throughout, if there is one.
std::optional<std::uint32_t> only_word(const StoredTensor& stored) {
  const std::shared_ptr<const std::byte> bytes = stored.map();
  const std::byte* first = bytes.get();
  if (!std::equal(first + sizeof(std::uint32_t), first + stored.byte_count(), first)) return std::nullopt;
  return load<std::uint32_t>(first);
}

/// Whether adding 1 to each field of a word of `gptq_v1`, with carries, is sure to give its zero points.
bool is_intact(std::uint32_t word, Lowering lowering, Fields fields) {
  const auto is_all_ones = [&](int field) {
    return (word >> field * fields.bits & fields.mask()) == fields.mask();
  };
  const int top = fields.count() - 1;
  if (lowering == Lowering::borrows_or_overwrites) return !is_all_ones(top) || !is_all_ones(top - 1);
  // The top field has no neighbour to overwrite. From an unknown producer, it could still mean 0 or 16.
  const int checked = lowering == Lowering::overwrites ? top : fields.count();
  for (int field = 0; field < checked; ++field) {
    if (is_all_ones(field)) return false;
  }
  return true;
}

void check_intact(const StoredTensor& stored, Lowering lowering, Fields fields) {
  if (lowering == Lowering::borrows) return;
  const std::shared_ptr<const std::byte> words = stored.map();
  for (std::int64_t index = 0; index < stored.shape[0] * stored.shape[1]; ++index) {
    if (is_intact(load<std::uint32_t>(words.get(), index), lowering, fields)) continue;
    stored.reject(
        ErrorCode::unsupported,
        concat("has a zero point of 0, ",
               lowering == Lowering::unknown
                   ? "which producers store in different ways, and the config names none that is known"
                   : "and its producer overwrote those of the neighbouring outputs when it stored that",
               "; quantize the model again, symmetrically or with a current GPTQModel"));
  }
}

Part read_zeros(const StoredTensor& stored, const Format& format, Fields fields) {
  const std::shared_ptr<const std::byte> words = stored.map();
  const Buffer zeros(stored.shape[0] * stored.shape[1] * fields.count(), Device::cpu());
  const bool is_lowered = format.packing == Packing::gptq_v1;
  // Added to the whole word, since a zero point of 0 borrowed from the next field.
  const std::uint32_t lowering = is_lowered ? fields.ones() : 0;
  std::byte* to = zeros.data();
  for (std::int64_t index = 0; index < stored.shape[0] * stored.shape[1]; ++index) {
    const auto word = load<std::uint32_t>(words.get(), index);
    const std::uint32_t points = format.packing == Packing::awq ? in_output_order(word) : word + lowering;
    for (int shift = 0; shift < 32; shift += fields.bits) *to++ = std::byte(points >> shift & fields.mask());
  }
  return part_in(zeros, DType::uint8, stored.shape[0], stored.shape[1] * fields.count()).transposed();
}

/// Empty if each zero point is the middle code.
PartReader take_zeros(LayerTensors& tensors, const Format& format, std::optional<bool> symmetric,
                      const ImportedLayer& layer) {
  tensors.take_matrix("qzeros");
  const StoredTensor& stored = tensors.take("qzeros", "I32", zeros_shape(layer));
  const Fields fields = fields_of(layer);
  const bool is_lowered = format.packing == Packing::gptq_v1;
  const std::optional<std::uint32_t> word = only_word(stored);
  if (word == fields.middles() - (is_lowered ? fields.ones() : 0)) return {};
  // Symmetric files of version 2 have been published with the label of version 1.
  if (word == fields.middles() && symmetric.value_or(true)) return {};
  if (symmetric.value_or(false))
    stored.reject(ErrorCode::invalid_file, "has zero points but the config says symmetric");
  if (is_lowered) check_intact(stored, format.lowering, fields);
  return [&stored, format, fields] { return read_zeros(stored, format, fields); };
}

}  // namespace

LayerSettings LayerSettings::read(const Json& usual, const Json& own) {
  const auto setting = [&](std::initializer_list<std::string_view> keys) {
    return (own.first_of(keys).is_present() ? own : usual).first_of(keys);
  };
  const auto is_on = [&](std::string_view key) {
    return setting({key}).boolean_or(false) || usual["meta"][key].boolean_or(false);
  };
  const Json symmetric = setting({"sym"});
  return {{integer_type(setting({"bits", "w_bit", "wbits"})),
           read_group_size(setting({"group_size", "q_group_size"}))},
          symmetric.is_present() ? std::optional(symmetric.boolean_or(true)) : std::nullopt,
          is_on("desc_act") && !is_on("static_groups") && !is_on("act_group_aware")};
}

std::vector<LayerSettings> candidates_for(LayerTensors& tensors, Packing packing, const Json& usual,
                                          const std::vector<Json>& named, const std::vector<Json>& entries) {
  std::vector<LayerSettings> candidates;
  const auto add = [&](const Json& own) {
    expect_plain_weights(own);
    expect_choice(own.backed_by(usual)["data_type"], "int");
    candidates.push_back(LayerSettings::read(usual, own));
  };
  std::ranges::for_each(named, add);
  if (named.empty()) add({});
  const auto is_fit = [&](const LayerSettings& settings) { return fits(tensors, packing, settings); };
  if (entries.size() > max_settings_tried || std::ranges::any_of(candidates, is_fit)) return candidates;
  add({});
  std::ranges::for_each(entries, add);
  return candidates;
}

ImportedLayer import_layer(LayerTensors& tensors, const Format& format,
                           const std::vector<LayerSettings>& candidates) {
  const LayerSettings settings = pick_settings(tensors, format.packing, candidates);
  ImportedLayer layer = describe_layer(tensors, format.packing, settings.scheme);
  if (layer.outputs % fields_of(layer).count() != 0) {
    tensors.take("scales").reject(ErrorCode::invalid_file,
                                  concat("has ", layer.outputs, " outputs, which do not fill whole words"));
  }
  layer.codes = take_codes(tensors, format.packing, layer);
  layer.zeros = take_zeros(tensors, format, settings.symmetric, layer);
  if (layer.zeros) layer.scheme.zero_kind = ZeroKind::point;
  const StoredTensor& scales = tensors.take_floats("scales", {layer.groups, layer.outputs});
  layer.scales = [read = mapped_floats(scales, layer.groups, layer.outputs)] { return read().transposed(); };
  if (tensors.has("g_idx") ||
      (settings.needs_group_indices && layer.groups > 1 && format.packing != Packing::awq))
    layer.assign_groups(tensors.take("g_idx", "I32", {layer.inputs}));
  return layer;
}

}  // namespace garfish::detail::qweight
