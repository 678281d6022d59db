"""A GPU in software, which runs the PTX that Triton compiles and reports what would go wrong on a real one.

| File | Its job |
|---|---|
| `driver.py`, `libcuda.c` | A mock CUDA driver under Triton's own launcher, and the hooks that send kernels to it |
| `blocks.py` | Runs one block of a grid, with its threads in lockstep |
| `matrices.py`, `arithmetic.py` | What the instructions compute |
| `memory.py` | Finds stray accesses, misaligned ones and races |
| `ptx.py` | Parses |
"""
