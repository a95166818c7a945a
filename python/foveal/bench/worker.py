"""Runs tasks in a child process, so that a crash, a GPU fault or a hang costs only one of them."""

import importlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

import foveal

Result = TypeVar("Result")
Progress = Callable[[str], None]

_SECONDS_TO_EXIT = 5


class TaskError(RuntimeError):
    """A task raised, crashed or hung. `step` is the last progress that it reported."""

    def __init__(self, reason: str, step: str) -> None:
        super().__init__(reason)
        self.step = step


class Worker:
    """Keeps one child for as long as its tasks succeed. It imports `preload` with no time limit."""

    def __init__(self, time_limit: float, preload: Sequence[str] = ()) -> None:
        self._time_limit = time_limit
        self._preload = preload
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(
        self, task: Callable[..., Result], *arguments: Any, progress: Progress = lambda _: None
    ) -> Result:
        """Calls `task(report, *arguments)`. Each call of `report` restarts the time limit."""
        is_new = self._child is None
        process, pipe = self._child or self._start()
        kind, step = "", ""
        value: Any = f"no answer within {self._time_limit:g} s (see --time-limit)"
        try:
            if is_new:
                pipe.recv()  # The child has done its imports.
            pipe.send((task, arguments))
            while pipe.poll(self._time_limit):
                kind, message = pipe.recv()
                if kind != "progress":
                    value = message
                    break
                step = message
                progress(step)
        except (EOFError, ConnectionError):
            process.join(_SECONDS_TO_EXIT)
            value = _ending(process.exitcode)
        if kind == "result":
            result: Result = value
            return result
        self.stop()
        raise TaskError(value, step)

    def stop(self) -> None:
        """The next task gets a new process."""
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join(_SECONDS_TO_EXIT)
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        # Not a fork: on macOS a forked child can lose its connection to Metal's compiler.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, foveal.num_threads(), self._preload))
        with _children_ignoring_interrupts():
            process.start()
            self._child = (process, ours)
        theirs.close()
        return self._child


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _children_ignoring_interrupts() -> Iterator[None]:
    """A terminal sends Ctrl-C to the children too, but it is for the parent to end them."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _serve(pipe: Connection, threads: int, preload: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for module in preload:
        importlib.import_module(module)
    foveal.set_num_threads(threads)
    pipe.send(None)
    while True:
        try:
            task, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(("result", task(lambda step: pipe.send(("progress", step)), *arguments)))
        except Exception as error:
            # After a GPU fault the clean-up fails too, and would hide the cause.
            cause = error if error.__suppress_context__ else error.__context__ or error
            pipe.send(("error", f"{type(cause).__name__}: {first_line(cause)}"))


def _ending(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"the process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"the process exited with status {exit_code}"
