"""Matmul and GEMV on a CPU: which routine suits one, packing, the inner loops, and their tasks."""
