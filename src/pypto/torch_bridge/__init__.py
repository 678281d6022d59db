"""Kernels inside torch: custom operators, Dynamo, autograd, transforms and saved programs."""
