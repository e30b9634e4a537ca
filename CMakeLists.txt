cmake_minimum_required(VERSION 3.25)
project(garfish VERSION 0.1.0 DESCRIPTION "Fast linear layers for language models" LANGUAGES C CXX)

option(GARFISH_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(GARFISH_CLI "Build the garfish command" ${PROJECT_IS_TOP_LEVEL})
option(GARFISH_INSTALL "Install Garfish and its CMake package" ${PROJECT_IS_TOP_LEVEL})
option(GARFISH_WERROR "Fail on compiler warnings, register spills and serialized wgmma" OFF)
set(GARFISH_FORMATS "int4;int8;fp8;nvfp4;mxfp4;dense" CACHE STRING "The weight formats whose GPU kernels are built")

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/TopLevel.cmake)
endif()
include(cmake/Cuda.cmake)
include(cmake/CompileOptions.cmake)
include(cmake/Dependencies.cmake)

# Programs find the library by a relative path, so that a build folder can be moved.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_subdirectory(src)
add_subdirectory(integrations/mpi)
if(GARFISH_CLI)
  add_subdirectory(cli)
endif()

if(GARFISH_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
if(GARFISH_INSTALL)
  include(cmake/Install.cmake)
endif()
