garfish_objects(c communicator.cpp layers.cpp weights.cpp)
