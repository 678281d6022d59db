"""The GPU backend: Triton source, from the same schedule as the CPU's."""
