"""`python -m distcore` is the `distcore` command."""

import sys

from distcore.cli import main

if __name__ == "__main__":
    sys.exit(main())
