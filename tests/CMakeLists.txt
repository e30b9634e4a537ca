find_package(GTest REQUIRED)

# One program holds every C++ test, so that it is easy to take to a machine with a GPU.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
if(NOT GARFISH_CUDA)
  list(FILTER sources EXCLUDE REGEX "/tests/cuda/")
endif()
add_executable(garfish_tests ${sources})
garfish_compile_options(garfish_tests)
target_include_directories(garfish_tests PRIVATE .)
target_link_libraries(garfish_tests PRIVATE garfish_internal garfish_nlohmann_json GTest::gmock GTest::gtest_main)
# Tests spend their time in the library, and compile several times faster unoptimized.
target_compile_options(garfish_tests PRIVATE -O0)

include(GoogleTest)
gtest_discover_tests(garfish_tests DISCOVERY_MODE PRE_TEST)
