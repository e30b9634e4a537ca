include(${PROJECT_SOURCE_DIR}/cmake/GoogleTestLibrary.cmake)

# One program holds every C++ test, so that it is easy to take to a machine with a GPU.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/tests/(fuzz|mpi)/")
if(NOT GARFISH_CUDA)
  list(FILTER sources EXCLUDE REGEX "/tests/cuda/")
endif()
list(FILTER sources EXCLUDE REGEX "/tests/tensorrt/shell_")
add_executable(garfish_tests ${sources})
garfish_compile_options(garfish_tests)
garfish_precompile(garfish_tests <gmock/gmock.h> <random> <thread>)
target_include_directories(garfish_tests PRIVATE .)
if(GARFISH_CUDA)
  set(recordings ${PROJECT_SOURCE_DIR}/benchmarks/cost_model)
  target_sources(garfish_tests PRIVATE ${recordings}/recording.cpp)
  set_source_files_properties(cuda/cost_model_test.cpp PROPERTIES
    INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/benchmarks COMPILE_DEFINITIONS GARFISH_RECORDINGS="${recordings}")
endif()
# cuda/out_of_memory_test.cpp and checkpoint/interruption_test.cpp make these fail.
foreach(function IN ITEMS cudaMalloc cudaFree pwrite fsync mkdtemp linkat rename renameat2)
  target_link_options(garfish_tests PRIVATE LINKER:--wrap=${function})
endforeach()
target_link_libraries(garfish_tests PRIVATE
  garfish_tensorrt_logic garfish_internal garfish_nlohmann_json GTest::gmock GTest::gtest_main)
# Tests spend their time in the library, and compile several times faster unoptimized.
target_compile_options(garfish_tests PRIVATE -O0)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=.*(address|thread)")
  set_source_files_properties(support/allocations.cpp PROPERTIES COMPILE_DEFINITIONS GARFISH_SANITIZED)
endif()

include(GoogleTest)
gtest_discover_tests(garfish_tests TEST_FILTER "-*Gpu*:*Long*"
  NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

function(garfish_gpu_test name)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/support/run_on_gpu.sh ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
endfunction()

# The GPU cases share one process, because starting CUDA takes a second.
garfish_gpu_test(Gpu.Library $<TARGET_FILE:garfish_tests> --gtest_filter=*Gpu*-*Long* --gtest_brief=1)

add_subdirectory(fuzz)
add_subdirectory(mpi)
add_subdirectory(package)
if(TARGET garfish_tensorrt)
  add_subdirectory(tensorrt)
endif()
