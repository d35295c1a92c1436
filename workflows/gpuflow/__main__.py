"""``python -m gpuflow``."""

import sys

from gpuflow.cli import main

if __name__ == "__main__":
    sys.exit(main())
