# Decides whether the CUDA back end is built, and enables the language.

include(CheckLanguage)
if(NOT DEFINED GARFISH_CUDA)
  check_language(CUDA)
  # pip shows what a build prints only if it fails.
  if(SKBUILD AND NOT CMAKE_CUDA_COMPILER)
    execute_process(COMMAND nvidia-smi --list-gpus RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(status EQUAL 0)
      message(FATAL_ERROR "This machine has an NVIDIA GPU but no CUDA toolkit. Put nvcc 13 on the PATH or name "
        "it in CUDACXX, or set GARFISH_CUDA=OFF to install Garfish for the CPU only.")
    endif()
  endif()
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
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is version ${CMAKE_CUDA_COMPILER_VERSION}, but Garfish needs "
      "nvcc 13. Name one in CMAKE_CUDA_COMPILER, or pass -DGARFISH_CUDA=OFF to build for the CPU only.")
  endif()
  find_package(CUDAToolkit 13 REQUIRED)
  # cuBLASLt is opened at run time, and the toolkit may be in no folder that the loader searches.
  list(APPEND CMAKE_BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
else()
  message(STATUS "Garfish: building for the CPU only, since GARFISH_CUDA is off")
endif()
