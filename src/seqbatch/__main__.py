"""`python -m seqbatch`."""

import sys

from seqbatch._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
