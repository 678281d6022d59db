"""`Tensor`: its declaration, its methods, and where its contents are while a kernel is recorded."""
