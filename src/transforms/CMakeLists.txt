garfish_objects(transforms fuse.cpp quantize.cpp quantize_floats.cpp raw_layout.cpp shard.cpp weights.cpp)
