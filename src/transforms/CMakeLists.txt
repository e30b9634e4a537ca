garfish_objects(transforms expert_weights.cpp fuse.cpp quantize.cpp quantize_floats.cpp raw_layout.cpp shard.cpp
  weights.cpp)
