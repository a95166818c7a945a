"""A table of plain text, for a terminal or a Markdown file."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import fill

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

_WIDTH_OF_PROSE = 100
FLOP_UNITS = {"GFLOP/s": 1e9, "TFLOP/s": 1e12}


@dataclass
class Table:
    title: str
    #: A name that ends in ">" is aligned to the right.
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    note: str = ""
    #: Columns that a narrow terminal leaves out, in this order.
    dispensable: list[str] = field(default_factory=list)

    def add(self, *cells: str) -> None:
        self.rows.append([*cells, *[""] * (len(self.columns) - len(cells))])

    def show(self, console: Console) -> None:
        columns, *rows = self._fitted(console.width)
        table = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for name in columns:
            right = name.endswith(">")
            table.add_column(
                Text(name.removesuffix(">")), justify="right" if right else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(Text(f"\n{self.title}", style="bold"))
        for segments in console.render_lines(table, pad=False):
            line = Text.assemble(*((part.text, part.style or "") for part in segments))
            line.rstrip()
            console.print(line)
        if self.note:
            console.print(Text(fill(self.note, min(console.width, _WIDTH_OF_PROSE)), style="dim"))

    def markdown(self) -> str:
        columns, *rows = self._fitted(math.inf)
        lines = [
            [_escaped(name.removesuffix(">")) for name in columns],
            ["--:" if name.endswith(">") else "---" for name in columns],
            *([_escaped(cell) for cell in row] for row in rows),
        ]
        grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        return "\n\n".join(filter(None, [f"## {_escaped(self.title)}", grid, self.note])) + "\n"

    def _fitted(self, width: float) -> list[list[str]]:
        """The head and the rows, without empty columns or those that there is no room for."""
        columns = zip(self.columns, *self.rows, strict=True)
        kept = {cells[0]: cells for cells in columns if any(cells[1:])}
        for name in self.dispensable:
            if sum(max(map(len, cells)) + 2 for cells in kept.values()) - 2 > width:
                kept.pop(name, None)
        return [list(line) for line in zip(*kept.values(), strict=True)]


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def figure(value: float) -> str:
    """Three significant digits, with no exponent for large values."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def flop_unit(per_second: float) -> str:
    return "TFLOP/s" if per_second >= 1e13 else "GFLOP/s"


def flop_rate(per_second: float) -> str:
    unit = flop_unit(per_second)
    return f"{figure(per_second / FLOP_UNITS[unit])} {unit}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def mean_label(ratios: Sequence[float | None]) -> str:
    """Says so if some rows have no ratio."""
    known = sum(value is not None for value in ratios)
    return "geometric mean" + ("" if known == len(ratios) else f" ({known} of {len(ratios)})")


def _escaped(text: str) -> str:
    # An underscore inside a word has no meaning in Markdown.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
