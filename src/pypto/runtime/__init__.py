"""Compiles recorded programs for a backend, and launches them on torch's memory."""
