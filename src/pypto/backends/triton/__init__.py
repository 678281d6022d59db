"""The GPU backend: schedules a program for a GPU, and writes it as Triton source."""
