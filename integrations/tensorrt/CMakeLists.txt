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
garfish_precompile(garfish_tensorrt_logic)
set_target_properties(garfish_tensorrt_logic PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(garfish_tensorrt_logic PUBLIC . ${PROJECT_SOURCE_DIR}/include)

find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TensorRT_ROOT} ENV TensorRT_ROOT PATH_SUFFIXES include
  DOC "The folder of TensorRT's headers")
set(severity STATUS)
if(TensorRT_ROOT)
  set(severity WARNING)
endif()
if(NOT TensorRT_INCLUDE_DIR)
  message(${severity} "Garfish: not building the TensorRT plugins, since TensorRT_ROOT names no folder with its headers")
  return()
endif()
file(STRINGS ${TensorRT_INCLUDE_DIR}/NvInferRuntime.h has_plugin_v3 REGEX "IPluginV3OneRuntime" LIMIT_COUNT 1)
if(NOT has_plugin_v3 OR NOT GARFISH_CUDA)
  message(${severity} "Garfish: not building the TensorRT plugins, which need TensorRT 10 or 11, and GARFISH_CUDA")
  return()
endif()
message(STATUS "Garfish: building the TensorRT plugins with the headers in ${TensorRT_INCLUDE_DIR}")

add_library(garfish_tensorrt_headers INTERFACE)
target_include_directories(garfish_tensorrt_headers SYSTEM INTERFACE ${TensorRT_INCLUDE_DIR})
target_link_libraries(garfish_tensorrt_headers INTERFACE CUDA::cudart_static ${CMAKE_DL_LIBS})

add_library(garfish_tensorrt SHARED c_api.cpp creators.cpp gpu.cpp shell.cpp)
add_library(garfish::tensorrt ALIAS garfish_tensorrt)
garfish_compile_options(garfish_tensorrt)
target_include_directories(garfish_tensorrt PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(garfish_tensorrt PRIVATE garfish_tensorrt_logic garfish_tensorrt_headers PUBLIC garfish)
set_target_properties(garfish_tensorrt PROPERTIES
  EXPORT_NAME tensorrt
  INSTALL_RPATH $ORIGIN
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# It is never unloaded, because libgarfish keeps its warning handler.
target_link_options(garfish_tensorrt PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--no-undefined,-z,nodelete")
