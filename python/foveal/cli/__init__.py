"""The `foveal` command. docs/guide/cli.md is its manual."""

import argparse
import importlib
import io
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import foveal

#: Modules of this package. `main` imports them, so that it can handle a Ctrl-C meanwhile.
_COMMANDS = ("run", "devices", "doctor", "bench", "tune", "llama", "onnx")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if a check or a device failed, 2 for bad input, or 130 if interrupted."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    # Being told to end is handled as Ctrl-C is: children stop, and what was measured is saved.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # What follows `llama` is another program's, and stays as it is.
        words = arguments if "llama" in arguments[:1] else _with_negatives_joined(arguments)
        options = _parser().parse_args(words or ["run"])
        status: int = options.execute(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except (ValueError, TypeError) as error:
        return _refuse(str(error), 2)
    except MemoryError as error:
        return _refuse(f"out of memory: {error}", 1)
    except RuntimeError as error:
        return _refuse(str(error), 1)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")


def _with_negatives_joined(arguments: Sequence[str]) -> list[str]:
    """argparse would take a value such as -1e-3 or -2,5 for a flag."""
    joined: list[str] = []
    for word in arguments:
        if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.match(r"-(\.?\d|inf)", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="foveal",
        description="Exact, fused attention.",
        epilog="With no command, foveal runs one layer of a real model and checks the result.",
    )
    parser.add_argument("--version", action="version", version=f"foveal {foveal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(execute=module.execute)
        module.add_arguments(command)
    return parser


def _refuse(message: str, status: int) -> int:
    from foveal.cli.terminal import printable

    print(f"foveal: {printable(' '.join(message.split()))}", file=sys.stderr)
    return status
