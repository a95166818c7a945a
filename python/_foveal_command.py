"""Starts the `foveal` command. It is outside the package, so as to run before that is imported."""

import signal
import sys


def main() -> int:
    # Until the command can handle Ctrl-C, it ends the process without a traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from foveal import cli

    signal.signal(signal.SIGINT, handler)
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
