garfish_objects(layer layer_plan.cpp linear.cpp operands.cpp packing.cpp)
