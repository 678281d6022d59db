"""Run-time loops and branches, and the Python state that they carry. See docs/carried-state.md."""
