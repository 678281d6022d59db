"""Routines that are generated like kernels, but compiled once and shared. A name says which to generate."""
