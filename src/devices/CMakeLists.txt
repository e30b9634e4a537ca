garfish_objects(devices convert.cpp device.cpp)
set_source_files_properties(device.cpp PROPERTIES COMPILE_DEFINITIONS
  "GARFISH_VERSION=\"${PROJECT_VERSION}\";GARFISH_WITH_CUDA=$<BOOL:${GARFISH_CUDA}>")
