garfish_objects(parallel
  communicator.cpp
  connection.cpp
  directory_group.cpp
  host_reducer.cpp
  meeting.cpp
  placement.cpp
  signature.cpp
  thread_group.cpp
  waiting.cpp)
target_compile_definitions(garfish_parallel PRIVATE GARFISH_WITH_CUDA=$<BOOL:${GARFISH_CUDA}>)

if(GARFISH_CUDA)
  target_sources(garfish_parallel PRIVATE loan.cpp nccl_reducer.cpp peer_memory.cpp peer_reducer.cpp
    self_test.cpp watched_nccl.cpp)
  target_include_directories(garfish_parallel SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
