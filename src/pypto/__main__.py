"""`python -m pypto` is the `pypto` command."""

import sys

from pypto.cli import main

if __name__ == "__main__":
    sys.exit(main())
