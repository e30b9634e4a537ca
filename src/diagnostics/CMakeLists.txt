garfish_objects(diagnostics benchmark.cpp benchmark_ranks.cpp output_check.cpp sample_weights.cpp tune.cpp)
