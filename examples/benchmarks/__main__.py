"""Entry point of `python -m examples.benchmarks`."""

import sys

from examples.benchmarks.cli import main

sys.exit(main())
