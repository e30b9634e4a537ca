"""The garfish command, which is a compiled program beside this file."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execv(Path(__file__).with_name("garfish"), ["garfish", *sys.argv[1:]])


if __name__ == "__main__":
    main()
