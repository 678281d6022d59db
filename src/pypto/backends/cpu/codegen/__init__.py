"""Generates a native function for a schedule, and one for each of its groups and nests."""
