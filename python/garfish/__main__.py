"""The garfish command. It is the compiled program, with Python for what that cannot do alone."""

import os
import signal
import sys

from garfish import _host, _program


def main() -> None:
    # Python would ignore the one, and keep the other waiting until the program returns.
    for number in (signal.SIGPIPE, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    sys.exit(_program.run([b"garfish", *map(os.fsencode, sys.argv[1:])], _host))


if __name__ == "__main__":
    main()
