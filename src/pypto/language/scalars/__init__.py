"""Run-time integers and floats, and typed constants."""
