garfish_objects(diagnostics benchmark.cpp benchmark_experts.cpp benchmark_ranks.cpp experts_trial.cpp floor.cpp
  output_check.cpp sample_weights.cpp trial.cpp tune.cpp tune_experts.cpp)
