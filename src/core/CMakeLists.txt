garfish_objects(core device.cpp errors.cpp matrix.cpp matrix_checks.cpp parallel.cpp scheme.cpp)
