garfish_objects(weights layout.cpp mixture.cpp regrouping.cpp view.cpp)
