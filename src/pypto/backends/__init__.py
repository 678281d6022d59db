"""What runs IR: the interpreter, which defines its meaning, and the compilers."""
