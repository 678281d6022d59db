"""What records IR: tensors, scalars, loops, option scopes and the operations."""
