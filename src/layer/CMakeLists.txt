garfish_objects(layer experts.cpp experts_pipeline.cpp experts_plan.cpp layer_plan.cpp linear.cpp norm.cpp operands.cpp
  packing.cpp pipeline.cpp router.cpp rows_in.cpp rows_out.cpp tuned_table.cpp)
