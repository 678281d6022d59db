"""Decompositions that torch lacks, or has in a form that is slow here or has another gradient. A family a file."""
