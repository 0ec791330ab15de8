# SPDX-License-Identifier: GPL-2.0-or-later
"""Tables for a terminal. Nothing that passes through here is taken as markup or as an escape."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def printable(text: str) -> str:
    """Text from a guest or a user, with its control characters spelled out."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def spreadsheet_text(text: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)


def print_text(text: str = "") -> None:
    print(printable(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str] | None], left: int = 1) -> None:
    """The first `left` columns are text and the rest numbers. A row of None is a gap."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, safe_box=True)
    for number, title in enumerate(header):
        table.add_column(printable(title), justify="left" if number < left else "right")
    for row in rows:
        table.add_row(*map(printable, row or ()))
    # Wider than any table: a number that is cut short would be a wrong number.
    console = Console(width=1000, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    sys.stdout.writelines(line.rstrip() + "\n" for line in capture.get().splitlines())


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:,.1f} {unit}"
    return f"{nanoseconds:.0f} ns"
