"""``python -m gbpipes``."""

import sys

from gbpipes.cli import main

if __name__ == "__main__":
    sys.exit(main())
