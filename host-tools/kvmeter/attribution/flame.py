# SPDX-License-Identifier: GPL-2.0-or-later
"""Exits as a flame graph in one HTML file, or as folded stacks for other viewers."""

import importlib.util
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from kvmeter.counters.code import Code, CodeRow, by_function, sum_rows
from kvmeter.counters.render.as_table import time_label
from kvmeter.counters.render.code import caveats
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import HostInfo
from kvmeter.output.files import replacing
from kvmeter.output.terminal import one_line

# A browser takes seconds to draw more stacks than this, and they would be too narrow to see.
MOST_DRAWN = 1500
_MOST_KEPT = 50_000
_PAGE_SUFFIXES = (".html", ".htm")


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in _PAGE_SUFFIXES


def check_target(path: Path) -> None:
    """So that a mistake is found before the measurement, and not after it."""
    if not _is_page(path) and path.suffix != ".folded":
        raise KvmeterError(f"--flame {path}: the name must end in .html or .folded")
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise KvmeterError(f"--flame {path}: that file cannot be written")
    if _is_page(path) and not all(map(importlib.util.find_spec, ("jinja2", "plotly"))):
        raise KvmeterError("this install cannot draw a flame graph: give --flame FILE.folded")


def _stack(row: CodeRow) -> tuple[str, ...]:
    base = [row.process] if row.process else []
    frames = (
        *base,
        row.mode or "unknown mode",
        *reversed(row.callers or ()),
        row.place,
        row.reason,
    )
    return tuple(map(one_line, frames))


def folded_stacks(rows: Iterable[CodeRow], by_time: bool = False) -> str:
    weights: Counter[str] = Counter()
    for row in rows:
        stack = ";".join(frame.replace(";", ":") for frame in _stack(row))
        weights[stack] += (row.time_ns or 0) if by_time else row.count
    return "".join(f"{stack} {weight}\n" for stack, weight in sorted(weights.items()) if weight)


def _heaviest(rows: Sequence[CodeRow], most: int) -> tuple[CodeRow, ...]:
    """Keep those with the most exits and those with the most time. The rest become "other"."""
    slowest = sorted(rows, key=lambda row: -(row.time_ns or 0))
    kept = {*rows[: most // 2], *slowest[: most // 2]} if len(rows) > most else set(rows)
    return sum_rows(
        row if row in kept else CodeRow(row.reason, row.mode, None, row.count, row.time_ns)
        for row in rows
    )


def _boxes(rows: Iterable[CodeRow]) -> list[dict[str, Any]]:
    """Each has the index of its parent, which comes before it."""
    root: dict[str, Any] = {"name": "all", "parent": None, "kind": "all", "values": [0, 0]}
    boxes = [root]
    indexes: dict[tuple[str, ...], int] = {(): 0}
    for row in rows:
        stack = _stack(row)
        for depth in range(len(stack) + 1):
            if (path := stack[:depth]) not in indexes:
                indexes[path] = len(boxes)
                kind = "reason" if path == stack else row.mode or "other"
                kind = "all" if row.process and depth == 1 else kind
                parent = indexes[path[:-1]]
                boxes.append({"name": path[-1], "parent": parent, "kind": kind, "values": [0, 0]})
            values = boxes[indexes[path]]["values"]
            values[:] = values[0] + row.count, values[1] + (row.time_ns or 0)
    return boxes


def flame_page(code: Code, subject: str, host: HostInfo) -> str:
    import jinja2
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    rows = by_function(code.rows)
    is_timed = any(row.time_ns for row in rows)
    source = resources.files(__package__).joinpath("flame.html").read_text("utf-8")
    total = f"{sum(row.count for row in rows):,} exits, on {host.description}."
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(
        title=one_line(f"The code behind the exits of {subject}"),
        notes=map(one_line, (total, *caveats(code), *code.refused)),
        measures=["count", time_label(host)] if is_timed else ["count"],
        boxes=_boxes(_heaviest(rows, MOST_DRAWN)),
        depth=max((len(_stack(row)) for row in rows), default=1),
        folded=[folded_stacks(rows), folded_stacks(rows, by_time=True)],
        library=get_plotlyjs(),
    )


class Flames:
    """Files that show all the exits that have been added so far."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._sum = Code(())

    def add(self, code: Code, subject: str, host: HostInfo) -> None:
        if not self._paths:
            return
        rows = _heaviest(by_function((*self._sum.rows, *code.rows)), _MOST_KEPT)
        self._sum = replace(code, rows=rows, exact=code.exact and self._sum.exact)
        for path in self._paths:
            text = flame_page(self._sum, subject, host) if _is_page(path) else folded_stacks(rows)
            with replacing(path) as file:
                file.write(text.encode())
