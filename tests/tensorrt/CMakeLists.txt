# The tests of the plugins' logic again, and some more, through libgarfish_tensorrt.so.

add_library(garfish_tensorrt_driver OBJECT shell_driver.cpp)
garfish_compile_options(garfish_tensorrt_driver)
target_include_directories(garfish_tensorrt_driver PUBLIC ..)
target_link_libraries(garfish_tensorrt_driver PUBLIC garfish_tensorrt_logic garfish::tensorrt garfish_tensorrt_headers)

add_executable(garfish_tensorrt_tests
  all_reduce_test.cpp
  plugin_test.cpp
  refusal_test.cpp
  shell_runtime_test.cpp
  shell_test.cpp
  ../support/allocations.cpp
  ../support/environment.cpp)
garfish_compile_options(garfish_tensorrt_tests)
target_compile_options(garfish_tensorrt_tests PRIVATE -O0)
target_link_libraries(garfish_tensorrt_tests PRIVATE
  garfish_tensorrt_driver garfish_nlohmann_json GTest::gmock GTest::gtest_main)

add_test(NAME TensorRt.Shell COMMAND garfish_tensorrt_tests --gtest_filter=-*Gpu* --gtest_brief=1)
garfish_gpu_test(Gpu.TensorRt.Shell $<TARGET_FILE:garfish_tensorrt_tests> --gtest_filter=*Gpu* --gtest_brief=1)
