"""The reference backend: it runs the IR as it was recorded, one node at a time, with NumPy."""
