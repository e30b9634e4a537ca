garfish_objects(weights experts_layout.cpp layout.cpp mixture.cpp raw_layout.cpp regrouping.cpp scans.cpp view.cpp)
