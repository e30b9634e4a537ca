# Installs the library, its headers, the program, and the package that find_package(garfish) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS garfish garfish_mpi EXPORT garfish INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/garfish integrations/mpi/include/garfish TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/garfish)

if(TARGET garfish_cli)
  file(RELATIVE_PATH library_folder ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET garfish_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${library_folder}")
  install(TARGETS garfish_cli)
endif()

if(TARGET garfish_tensorrt)
  install(TARGETS garfish_tensorrt EXPORT garfish)
  install(DIRECTORY integrations/tensorrt/include/garfish TYPE INCLUDE)
endif()

# Users need none of our dependencies, so the exported target is the whole package.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/garfish)
install(EXPORT garfish NAMESPACE garfish:: FILE garfishConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(garfishConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/garfishConfigVersion.cmake DESTINATION ${package_folder})
