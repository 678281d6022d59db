"""Symmetric memory at run time: shared between the ranks of one host, and reached through Gloo on the others."""
