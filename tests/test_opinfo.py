"""A seeded part of PyTorch's operator database. `make opinfo` runs all of it."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[1] / "tools" / "opinfo.py"


@pytest.mark.slow
def test_no_sample_is_wrong_or_crashes_or_is_accepted_against_torch():
    names = ["diff", "unfold", "gather", "trace", "nn.functional.embedding", "nn.functional.huber_loss"]
    command = [sys.executable, TOOL, "--samples", "1", "--min-pass", "0.8", "--only", *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
