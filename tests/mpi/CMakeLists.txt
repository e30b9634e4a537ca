# Open MPI needs leave to run as root, and more ranks than there are cores. The ranks stay on this machine.
set(open_mpi_settings OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_plm=isolated)
list(APPEND open_mpi_settings ASAN_OPTIONS=detect_leaks=0) # It does not free all that it allocates.

# garfish_mpi_test(NAME RANKS TARGET ARGUMENTS...)
function(garfish_mpi_test name ranks target)
  if(MPI_C_FOUND)
    add_test(NAME ${name}
      COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:${target}> ${ARGN})
  else()
    add_test(NAME ${name} COMMAND sh -c "echo 'MPI is not installed'; exit 77")
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${open_mpi_settings}" SKIP_RETURN_CODE 77 TIMEOUT 120)
endfunction()

find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND)
  add_executable(garfish_mpi_tests mpi_test.cpp)
  garfish_compile_options(garfish_mpi_tests)
  target_compile_options(garfish_mpi_tests PRIVATE -O0)
  target_link_libraries(garfish_mpi_tests PRIVATE garfish::mpi MPI::MPI_C GTest::gmock)
endif()

garfish_mpi_test(Mpi.Groups 4 garfish_mpi_tests --gtest_brief=1)
garfish_mpi_test(Examples.TensorParallelMlpOn2Ranks 2 tensor_parallel_mlp cpu)
garfish_mpi_test(Examples.TensorParallelMlpOn4Ranks 4 tensor_parallel_mlp cpu)
