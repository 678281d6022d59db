"""From the recorded program to a schedule of fused loop nests, a pass a file."""
