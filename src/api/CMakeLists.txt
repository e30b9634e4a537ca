garfish_objects(api
  benchmark.cpp
  c_api.cpp
  c_api_weights.cpp
  checkpoint.cpp
  device.cpp
  fuse.cpp
  layer_plan.cpp
  linear.cpp
  operands.cpp
  output_check.cpp
  packing.cpp
  quantize.cpp
  quantize_floats.cpp
  quantize_model.cpp
  raw_layout.cpp
  sample_model.cpp
  sample_weights.cpp
  shard.cpp
  tensor_file.cpp
  tuning.cpp
  weights.cpp)
target_link_libraries(garfish_api PRIVATE garfish_nlohmann_json)
set_source_files_properties(device.cpp PROPERTIES COMPILE_DEFINITIONS
  "GARFISH_VERSION=\"${PROJECT_VERSION}\";GARFISH_WITH_CUDA=$<BOOL:${GARFISH_CUDA}>")
