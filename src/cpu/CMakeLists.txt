garfish_objects(cpu backend.cpp)
