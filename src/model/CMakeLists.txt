garfish_objects(model checkpoint.cpp model_config.cpp model_plan.cpp model_writer.cpp
  sample_model.cpp tensor_file.cpp)
target_link_libraries(garfish_model PRIVATE garfish_nlohmann_json)
