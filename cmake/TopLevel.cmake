# Defaults that are not ours to choose when Garfish is part of another project.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release or RelWithDebInfo" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(GARFISH_CCACHE ccache DOC "The compiler cache; OFF for none")
foreach(language C CXX CUDA)
  if(GARFISH_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${GARFISH_CCACHE})
  endif()
endforeach()
