"""`Tensor`: its declaration, and where its contents are during a trace."""
