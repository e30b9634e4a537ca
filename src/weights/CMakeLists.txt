garfish_objects(weights layout.cpp view.cpp)
