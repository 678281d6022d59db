"""What a trace assumed of Python's values, which each later call checks."""
