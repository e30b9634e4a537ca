cmake_minimum_required(VERSION 3.25)
project(garfish VERSION 0.1.0 DESCRIPTION "Fast linear layers for language models" LANGUAGES C CXX)

option(GARFISH_CLI "Build the garfish command" ${PROJECT_IS_TOP_LEVEL})
option(GARFISH_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(GARFISH_WERROR "Fail on compiler warnings" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/Cuda.cmake)
include(cmake/CompileOptions.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(src)

if(GARFISH_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
