garfish_objects(weights layout.cpp regrouping.cpp view.cpp)
