"""Ways to see inside a kernel: explanations, profiles, run-time printing, and the reports that options ask for."""
