# Installs what is compiled into the wheel's one package. scikit-build-core adds the Python files.

# A wheel cannot hold links, so the library's only name is the one that programs ask for.
set_target_properties(garfish PROPERTIES VERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# It opens cuBLASLt and NCCL at run time: from NVIDIA's packages beside ours, or else from the toolkit.
set_property(TARGET garfish PROPERTY INSTALL_RPATH
  $ORIGIN/../nvidia/cu13/lib $ORIGIN/../nvidia/nccl/lib ${CUDAToolkit_LIBRARY_DIR})
set_target_properties(garfish_extension garfish_program_extension PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS garfish garfish_extension garfish_program_extension LIBRARY DESTINATION garfish NAMELINK_SKIP)
install(FILES ${PROJECT_BINARY_DIR}/python/garfish/_core.pyi ${PROJECT_BINARY_DIR}/python/garfish/_program.pyi
  DESTINATION garfish)
