"""Writes LLVM IR, and has LLVM turn it into object code."""
