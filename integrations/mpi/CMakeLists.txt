# The adapter is a header. Its users link garfish::mpi and an MPI of their choice.
add_library(garfish_mpi INTERFACE)
add_library(garfish::mpi ALIAS garfish_mpi)
set_target_properties(garfish_mpi PROPERTIES EXPORT_NAME mpi)
target_include_directories(garfish_mpi INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(garfish_mpi INTERFACE garfish)
# The C++ bindings that MPI 3 removed would need a library of their own.
target_compile_definitions(garfish_mpi INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
