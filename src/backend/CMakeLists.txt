garfish_objects(backend aligned_rows.cpp)
