"""Two-way nearest-neighbour search and margin scores.

`op.py` has the operators that mnmt calls, and `reference.py` their formulas in plain torch. `cpu.py` and `gpu.py`
launch the C++ and CUDA kernels, whose shared definitions are in csrc/mining/select.h. `check.py` compares the CUDA
kernels with the reference.
"""
