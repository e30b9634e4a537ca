garfish_objects(core errors.cpp matrix_checks.cpp parallel.cpp values.cpp)
