"""What rewritten code calls to read an attribute or an item, and to call a function."""
