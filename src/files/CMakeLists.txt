garfish_objects(files atomic_output.cpp file.cpp json.cpp)
target_link_libraries(garfish_files PRIVATE garfish_nlohmann_json)
