garfish_objects(checkpoint
  architecture.cpp
  atomic_output.cpp
  compressed_tensors_config.cpp
  compressed_tensors_export.cpp
  compressed_tensors_import.cpp
  file.cpp
  json.cpp
  model_folder.cpp
  names.cpp
  producers.cpp
  quantization_plan.cpp
  safetensors.cpp
  safetensors_writer.cpp)
target_link_libraries(garfish_checkpoint PRIVATE garfish_nlohmann_json)
