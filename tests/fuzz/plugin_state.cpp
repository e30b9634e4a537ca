// An outline has three sections: a plugin's name with its given fields, the fields that building added, and
// the inputs of a call. Any other input is a block of saved fields, without its checksum.

#include <deque>

#include "communicators.hpp"
#include "core/elements.hpp"
#include "harness.hpp"
#include "outline.hpp"
#include "plugin.hpp"

namespace garfish::fuzzing {
namespace {

using tensorrt::Field;
using tensorrt::Fields;
using tensorrt::FieldType;

/// With the checksum of version 1, which a mutation would hardly ever find.
std::string sealed(std::string_view contents) {
  std::uint64_t sum = 0;
  for (std::int64_t word = 0; word < std::ssize(contents) / 8; ++word) {
    sum = (sum ^ detail::load<std::uint64_t>(contents.data(), word)) * 0x9E3779B97F4A7C15;
    sum ^= sum >> 32;
  }
  return std::string(contents).append(reinterpret_cast<const char*>(&sum), sizeof sum);
}

void read_block(std::string_view contents) {
  const Fields saved = Fields::decode(sealed(contents));
  const Fields copy(saved.all());
  expect(Fields::decode(copy.encoded()).all().size() == copy.all().size(), "fields survive saving");
}

Fields read_fields(const std::string& text) {
  // In the order of `FieldType`.
  constexpr auto types = std::to_array<std::pair<std::string_view, int>>(
      {{"f32", 32}, {"f16", 16}, {"bf16", 16}, {"int8", 8}, {"int32", 32}, {"int64", 64}});
  const std::vector<Array> arrays = read_arrays(text);
  std::deque<std::string> contents;
  std::vector<Field> fields;
  for (const Array& array : arrays) {
    const auto* type =
        std::ranges::find_if(types, [&](const auto& each) { return each.first == array.type; });
    if (type == types.end()) {
      fields.push_back(Field::text(array.name, array.values));
    } else {
      fields.push_back({array.name, static_cast<FieldType>(type - types.begin()),
                        contents.emplace_back(array.bytes(type->second)).data(), array.count()});
    }
  }
  return Fields(fields);
}

/// The way of TensorRT's runtime, with buffers of exactly the sizes that it would give.
void run(tensorrt::Plugin& plugin, const std::vector<Array>& inputs) {
  std::vector<tensorrt::Shape> shapes;
  std::deque<std::string> tensors;
  std::vector<const void*> pointers;
  for (const Array& input : inputs) {
    pointers.push_back(tensors.emplace_back(input.bytes(bit_width(plugin.dtype(shapes.size())))).data());
    shapes.emplace_back(input.shape);
  }
  Array y;
  for (const tensorrt::Extent& extent : plugin.output_shape(0, shapes)) y.shape.push_back(extent.value);
  const std::array<void*, 3> outputs{
      tensors.emplace_back(y.bytes(bit_width(plugin.dtype(plugin.input_count())))).data()};
  const Buffer workspace(plugin.workspace_size(shapes), Device::cpu());
  tensorrt::add_communicator({0}, Communicator({}, Device::cpu(), 256, 256), nullptr);
  const std::unique_ptr<tensorrt::Plugin> context = plugin.attach();
  context->reshape(shapes);
  context->run({pointers.data(), outputs.data(), workspace.data()});
}

}  // namespace

void fuzz(std::string_view input) {
  const std::vector<Section> sections = read_sections(input);
  if (sections.size() < 2) {
    read_block(input);
    return;
  }
  const tensorrt::SavedState state{read_fields(sections[0].text), read_fields(sections[1].text)};
  const tensorrt::Host host{.device = Device::cpu(), .warn = [](std::string_view /*message*/) {}};
  for (const tensorrt::PluginKind* kind : {&tensorrt::garfish_linear, &tensorrt::groupwise_matmul,
                                           &tensorrt::gemm_all_reduce, &tensorrt::fully_connected}) {
    if (sections[0].title != kind->name) continue;
    const std::unique_ptr<tensorrt::Plugin> plugin = kind->restore(state.fields(), host);
    if (sections.size() > 2) run(*plugin, read_arrays(sections[2].text));
  }
}

}  // namespace garfish::fuzzing
