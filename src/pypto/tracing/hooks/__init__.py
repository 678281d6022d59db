"""What rewritten code calls to use a value, to read or assign an attribute or an item, and to call a function."""
