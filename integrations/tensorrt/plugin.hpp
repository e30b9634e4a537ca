// What the IPluginV3 shell asks of a plugin, in terms that need no TensorRT. Every call may throw.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "fields.hpp"
#include "garfish/device.hpp"
#include "require.hpp"

namespace garfish::tensorrt {

/// Where a plugin is made.
struct Host {
  Device device;
  int capability = 0;  ///< 90 for Hopper.
  void (*warn)(std::string_view message) = nullptr;
};

/// TensorRT's number for a type, which is also how fields name one.
inline std::int32_t type_code(DType dtype) {
  switch (dtype) {
    case DType::f32: return 0;
    case DType::f16: return 1;
    case DType::e4m3: return 6;
    case DType::bf16: return 7;
    case DType::e2m1: return 10;
    default: refuse("no plugin takes tensors of ", name(dtype));
  }
}

inline constexpr std::int64_t unknown_extent = -1;
using Shape = std::span<const std::int64_t>;
using Shapes = std::span<const Shape>;  ///< Of all the inputs.

/// The elements of a tensor, which are unknown if any extent is.
inline std::int64_t volume(Shape shape) {
  std::int64_t product = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) return unknown_extent;
    require(!__builtin_mul_overflow(product, extent, &product), "the shape ", shape, " is too large");
  }
  return product;
}

/// One extent of an output: a number, or if that is unknown, the same as one of an input.
struct Extent {
  std::int64_t value = unknown_extent;
  std::size_t input = 0;
  std::size_t axis = 0;

  friend bool operator==(const Extent&, const Extent&) = default;
};

struct Call {
  const void* const* inputs = nullptr;
  void* const* outputs = nullptr;
  void* workspace = nullptr;
  Stream stream = nullptr;
  bool is_captured = false;  ///< The work goes into a CUDA graph, and does not run now.
};

/// What an engine stores for a plugin.
struct SavedState {
  Fields given;
  Fields built;  ///< What building the engine decided.

  [[nodiscard]] std::array<Field, 2> fields() const {
    return {Field::of("given", FieldType::bytes, given.encoded()),
            Field::of("built", FieldType::bytes, built.encoded())};
  }

  static SavedState read(std::span<const Field> fields) {
    const auto decode = [&](std::string_view name) {
      const auto found = std::ranges::find(fields, name, &Field::name);
      require(found != fields.end() && found->type == FieldType::bytes && found->data != nullptr &&
                  found->length > 0,
              "the saved state lacks its part '", name, "'; build the engine with Garfish's plugins");
      return Fields::decode({static_cast<const char*>(found->data), static_cast<std::size_t>(found->length)});
    };
    return {decode("given"), decode("built")};
  }
};

class Plugin {
 public:
  virtual ~Plugin() = default;

  [[nodiscard]] virtual std::unique_ptr<Plugin> clone() const = 0;

  [[nodiscard]] virtual std::size_t input_count() const = 0;
  [[nodiscard]] virtual std::size_t output_count() const = 0;
  /// Outputs are counted after the inputs.
  [[nodiscard]] virtual DType dtype(std::size_t position) const = 0;
  /// This is the only call in which extents may be unknown.
  [[nodiscard]] virtual std::vector<Extent> output_shape(std::size_t output, Shapes shapes) const = 0;

  /// Adds an optimization profile.
  virtual void configure(Shapes least, Shapes most) = 0;
  virtual std::size_t workspace_size(Shapes most) = 0;
  [[nodiscard]] virtual SavedState save() const = 0;

  /// A clone with all that one execution context needs.
  [[nodiscard]] virtual std::unique_ptr<Plugin> attach() const = 0;
  /// Sets the shapes of the calls that follow. Once attached, it allocates nothing.
  virtual void reshape(Shapes shapes) = 0;
  virtual void run(const Call& call) = 0;
};

struct PluginKind {
  const char* name;
  const char* name_space;
  std::span<const Field> fields;  ///< Their names, which are string literals, and their usual types.
  std::unique_ptr<Plugin> (*make)(const Fields& given, const Fields* built, const Host& host);

  /// For a network, from the user's fields.
  [[nodiscard]] std::unique_ptr<Plugin> create(std::span<const Field> given, const Host& host) const {
    return make(with_known_names(Fields(given)), nullptr, host);
  }

  /// For an engine, from `SavedState::fields`.
  [[nodiscard]] std::unique_ptr<Plugin> restore(std::span<const Field> saved, const Host& host) const {
    const SavedState state = SavedState::read(saved);
    return make(with_known_names(state.given), &state.built, host);
  }

 private:
  /// Ignoring a misspelt field would change the result without a word.
  [[nodiscard]] Fields with_known_names(const Fields& given) const {
    for (const Field& field : given.all())
      require(std::ranges::count(fields, field.name, &Field::name) == 1, "there is no field ", field.name);
    return given;
  }
};

extern const PluginKind groupwise_matmul;
extern const PluginKind gemm_all_reduce;
extern const PluginKind fully_connected;
extern const PluginKind garfish_linear;

}  // namespace garfish::tensorrt
