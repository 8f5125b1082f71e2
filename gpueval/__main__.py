import sys

from gpueval.cli.commands import main

if __name__ == "__main__":
    sys.exit(main())
