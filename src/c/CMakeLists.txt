garfish_objects(c communicator.cpp experts.cpp layers.cpp weights.cpp)
