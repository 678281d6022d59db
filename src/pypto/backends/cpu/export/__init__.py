"""A kernel as an object file and a C header, which need neither Python nor torch."""
