"""Builds the package garfish_paddle for the installed Paddle.

GARFISH_LIBRARY_DIR names the folder of libgarfish.so, which must stay there. The default is build/src.
"""

import os
import sys
from pathlib import Path

import paddle
from paddle.utils.cpp_extension import CppExtension, CUDAExtension, setup

checkout = Path(__file__).resolve().parents[2]
library_dir = Path(os.environ.get("GARFISH_LIBRARY_DIR", checkout / "build" / "src")).resolve()
if not (library_dir / "libgarfish.so").exists():
    sys.exit(f"{library_dir} has no libgarfish.so; build Garfish, or set GARFISH_LIBRARY_DIR")

extension = CUDAExtension if paddle.is_compiled_with_cuda() else CppExtension
# Paddle defines this by itself only for extensions with a .cu file.
definitions = ["-DPADDLE_WITH_CUDA"] if paddle.is_compiled_with_cuda() else []
setup(
    name="garfish_paddle",
    ext_modules=extension(
        sources=["wi4a16.cpp"],
        include_dirs=[str(checkout / "include")],
        extra_compile_args={"cxx": ["-std=c++20", *definitions]},
        extra_link_args=[f"-L{library_dir}", "-lgarfish", f"-Wl,-rpath,{library_dir}"],
    ),
)
