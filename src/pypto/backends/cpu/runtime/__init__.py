"""Routines that are generated like kernels, but compiled once and shared. A routine's name encodes its parameters."""
