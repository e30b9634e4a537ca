# A project of its own, to copy. It finds an installed Garfish, or builds the one in GARFISH_CHECKOUT.
cmake_minimum_required(VERSION 3.25)
project(garfish_examples LANGUAGES C CXX)

if(GARFISH_CHECKOUT)
  add_subdirectory(${GARFISH_CHECKOUT} garfish)
elseif(NOT TARGET garfish::garfish)
  find_package(garfish 0.2 REQUIRED)
endif()

add_executable(linear_c linear.c)
target_link_libraries(linear_c PRIVATE garfish::garfish m)

add_executable(linear_cpp linear.cpp)
target_link_libraries(linear_cpp PRIVATE garfish::garfish)

add_executable(decode_llama decode_llama/main.cpp)
target_link_libraries(decode_llama PRIVATE garfish::garfish)

# Only this example needs the CUDA toolkit, because it calls CUDA itself.
find_package(CUDAToolkit 13 QUIET)
if(CUDAToolkit_FOUND)
  add_executable(cuda_graph cuda_graph.cpp)
  target_link_libraries(cuda_graph PRIVATE garfish::garfish CUDA::cudart_static)
endif()

find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND)
  add_executable(tensor_parallel_mlp tensor_parallel_mlp.cpp)
  target_link_libraries(tensor_parallel_mlp PRIVATE garfish::mpi MPI::MPI_C)
endif()
