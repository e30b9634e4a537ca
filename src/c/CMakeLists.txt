garfish_objects(c checkpoint.cpp communicator.cpp experts.cpp layers.cpp runtime.cpp weights.cpp)
