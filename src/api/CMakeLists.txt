garfish_objects(api
  benchmark.cpp
  c_api.cpp
  device.cpp
  linear.cpp
  output_check.cpp
  packing.cpp
  quantize.cpp
  weights.cpp)
set_source_files_properties(device.cpp PROPERTIES COMPILE_DEFINITIONS
  "GARFISH_VERSION=\"${PROJECT_VERSION}\";GARFISH_WITH_CUDA=$<BOOL:${GARFISH_CUDA}>")
