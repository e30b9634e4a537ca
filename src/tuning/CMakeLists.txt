garfish_objects(tuning tactic_table.cpp)
