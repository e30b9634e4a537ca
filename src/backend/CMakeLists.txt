garfish_objects(backend aligned_rows.cpp expected_load.cpp)
