"""Passes from IR to IR, a pass a file, and the analyses that they share."""
