# Decides whether the CUDA back end is built, and enables the language.

include(CheckLanguage)
if(NOT DEFINED GARFISH_CUDA)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  set(cuda_found ON)
else()
  set(cuda_found OFF)
endif()
option(GARFISH_CUDA "Build the CUDA back end" ${cuda_found})

if(GARFISH_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80) # Only for CMake's test of the compiler: each target names its own.
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 13 REQUIRED)
endif()
