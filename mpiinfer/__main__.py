import sys

from mpiinfer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
