"""Where the commands print. Text is never read as markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_WIDTH_OF_A_LOG = 160


def console(stderr: bool = False) -> Console:
    plain = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = _WIDTH_OF_A_LOG
    return plain


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Steps:
    """Leaves a line for each finished step, above a bar that only a terminal shows."""

    def __init__(self, bar: Progress, total: int) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=total)
        self._total = total
        self._done = 0

    def begin(self, name: str) -> Callable[[str], None]:
        """Returns a function that shows what the step is doing."""
        self._bar.update(self._task, description=name, refresh=True)
        return lambda doing: self._bar.update(
            self._task, description=f"{name}: {doing}", refresh=True
        )

    def finish(self, line: str) -> None:
        self._done += 1
        self._bar.advance(self._task)
        self._bar.console.print(f"[{self._done}/{self._total}] {line}", soft_wrap=True)


@contextmanager
def steps(total: int) -> Iterator[Steps]:
    errors = console(stderr=True)
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=errors,
        auto_refresh=False,  # A drawing thread would disturb the timings.
        transient=True,
        disable=not errors.is_terminal,
    )
    with bar:
        yield Steps(bar, total)


def say(label: str, text: str) -> None:
    print(f"{label:<8} {printable(text)}", flush=True)
