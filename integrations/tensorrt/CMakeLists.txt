# The plugins' logic needs no TensorRT, so it is tested everywhere.
add_library(garfish_tensorrt_logic STATIC EXCLUDE_FROM_ALL
  common_fields.cpp
  communicators.cpp
  engine_layer.cpp
  fields.cpp
  fully_connected.cpp
  garfish_linear.cpp
  gemm_all_reduce.cpp
  groupwise_matmul.cpp
  linear_plugin.cpp)
garfish_compile_options(garfish_tensorrt_logic)
set_target_properties(garfish_tensorrt_logic PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(garfish_tensorrt_logic PUBLIC . ${PROJECT_SOURCE_DIR}/include)
