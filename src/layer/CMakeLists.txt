garfish_objects(layer layer_plan.cpp linear.cpp norm.cpp operands.cpp packing.cpp pipeline.cpp rows_in.cpp)
