"""Text output: coloured on a terminal, and plain anywhere else."""

import os
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from outlast.agent.logs import console


def text(words: object, style: str = "") -> Text:
    """Escapes control characters and line breaks, because the words may come from a run."""
    return Text(console.plain(str(words)).replace("\n", "\\n"), style=style)


def terminal(fd: int = 1) -> Console:
    """By default, rich keeps bold under ``NO_COLOR`` and colours a pipe under ``FORCE_COLOR``."""
    coloured = os.isatty(fd) and not os.environ.get("NO_COLOR")
    return Console(color_system="auto" if coloured else None, force_terminal=os.isatty(fd))


def show(lines: Iterable[Text], fd: int = 1) -> None:
    screen = terminal(fd)
    with screen.capture() as captured:
        screen.print(Text("\n").join(lines), soft_wrap=True)
    console.write(fd, captured.get().encode(errors="backslashreplace"))


def table(rows: Sequence[Sequence[Text]], right: Iterable[int] = ()) -> Iterator[Text]:
    """Yields indented lines with aligned columns. The columns in ``right`` are right-aligned."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell.cell_len)
            line += (
                Text.assemble("  ", *((gap, cell) if index in right else (cell, gap)))
                if width
                else ""
            )
        line.rstrip()
        yield line
