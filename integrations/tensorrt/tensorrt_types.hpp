// Converts between TensorRT's types and the plugins' own.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "plugin.hpp"

namespace garfish::tensorrt {

/// In the order of `FieldType`.
inline constexpr std::array tensorrt_field_types{
    nvinfer1::PluginFieldType::kFLOAT32, nvinfer1::PluginFieldType::kFLOAT16,
    nvinfer1::PluginFieldType::kBF16,    nvinfer1::PluginFieldType::kINT8,
    nvinfer1::PluginFieldType::kINT32,   nvinfer1::PluginFieldType::kINT64,
    nvinfer1::PluginFieldType::kCHAR,    nvinfer1::PluginFieldType::kUNKNOWN};

inline nvinfer1::DataType to_tensorrt(DType dtype) {
  return static_cast<nvinfer1::DataType>(type_code(dtype));
}

inline std::vector<Field> from_tensorrt(const nvinfer1::PluginFieldCollection* collection) {
  std::vector<Field> fields;
  if (collection == nullptr || collection->fields == nullptr) return fields;
  for (const nvinfer1::PluginField& field :
       std::span(collection->fields, std::max(collection->nbFields, 0))) {
    if (field.name == nullptr) refuse("a field has no name");
    const auto* type = std::ranges::find(tensorrt_field_types, field.type);
    require(type != tensorrt_field_types.end(), "the field ", field.name, " has TensorRT's field type ",
            static_cast<int>(field.type), ", which no plugin takes");
    fields.push_back(
        {field.name, static_cast<FieldType>(type - tensorrt_field_types.begin()), field.data, field.length});
  }
  return fields;
}

/// Views fields as TensorRT takes them. Their names must be string literals.
class FieldList {
 public:
  FieldList() = default;
  FieldList(const FieldList&) = delete;
  FieldList& operator=(const FieldList&) = delete;

  void assign(std::span<const Field> fields) {
    fields_.clear();
    for (const Field& field : fields) {
      fields_.emplace_back(field.name.data(), field.data,
                           tensorrt_field_types.at(static_cast<std::size_t>(field.type)),
                           static_cast<std::int32_t>(field.length));
    }
    collection_.nbFields = static_cast<std::int32_t>(fields_.size());
    collection_.fields = fields_.data();
  }

  [[nodiscard]] const nvinfer1::PluginFieldCollection& collection() const { return collection_; }

 private:
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace garfish::tensorrt
