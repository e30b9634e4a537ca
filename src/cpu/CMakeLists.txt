garfish_objects(cpu avx2.cpp avx512.cpp backend.cpp dispatcher.cpp executor.cpp experts_executor.cpp input_reader.cpp
  portable.cpp processor.cpp quantize.cpp row_pass.cpp)
# Nothing reads the exception flags, and GCC only vectorizes a choice between floats once it knows that.
target_compile_options(garfish_cpu PRIVATE -fno-trapping-math)
# The pool's threads never end, so their code must not be unloaded.
target_link_options(garfish PRIVATE LINKER:-z,nodelete)
# At -O3, GCC jams two turns of the clipping search into one and then vectorizes it at half the width.
set_source_files_properties(quantize.cpp PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2;-ftree-vectorize>")
