"""The CPU backend: explicit vector code through LLVM, on torch's threads."""
