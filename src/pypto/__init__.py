"""OpenPTO: an independent compiler for PyPTO tensor kernels."""
