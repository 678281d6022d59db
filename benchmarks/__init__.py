"""Speed, as ratios to PyTorch in the same run. `make bench` runs it."""
