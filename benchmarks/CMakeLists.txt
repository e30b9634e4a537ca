add_executable(quantizer_bandwidth quantizer_bandwidth.cpp)
garfish_compile_options(quantizer_bandwidth)
target_link_libraries(quantizer_bandwidth PRIVATE garfish_internal)

add_executable(checkpoint_loading checkpoint_loading.cpp)
garfish_compile_options(checkpoint_loading)
target_link_libraries(checkpoint_loading PRIVATE garfish_internal garfish_nlohmann_json)

if(GARFISH_CUDA)
  add_executable(calls_in_context calls_in_context.cu)
  garfish_compile_options(calls_in_context)
  target_link_libraries(calls_in_context PRIVATE garfish_internal)
endif()

if(TARGET garfish_tensorrt_driver)
  add_executable(tensorrt_plugins tensorrt_plugins.cpp)
  garfish_compile_options(tensorrt_plugins)
  target_link_libraries(tensorrt_plugins PRIVATE garfish_tensorrt_driver)
endif()
