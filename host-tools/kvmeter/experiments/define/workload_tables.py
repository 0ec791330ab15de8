# SPDX-License-Identifier: GPL-2.0-or-later
"""Read the workloads that an experiment's file lists and defines."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kvmeter.experiments.define import workloads
from kvmeter.experiments.define.toml_file import Node
from kvmeter.experiments.define.workloads import SCRIPTS, WORK, Workload
from kvmeter.experiments.results import MAX_WORKLOADS

# A workload's files come first on the PATH, where they would hide our own programs.
_OUR_PROGRAMS = ("workload", "describe-system")
_RESERVED = (
    *("/dev", "/proc", "/sys", "/init", str(SCRIPTS), str(WORK)),
    *(f"/bin/{name}" for name in ("busybox", "sh", "guest-exit", *_OUR_PROGRAMS)),
)


def _argument(node: Node) -> str:
    text = str(int(node.value)) if isinstance(node.value, int) else node.as_(str)
    match = re.fullmatch(r"(\d{1,12}) ?(?:([kmg])(?:i?b)?)?", text.strip().lower(), re.ASCII)
    if not match:
        raise node.error(f'{text!r} is not a number, or a size such as "16M"')
    return match[1] + (match[2] or "")


def _pattern(node: Node) -> re.Pattern[str]:
    try:
        # Python only warns of [[:digit:]], and takes it for something else.
        with warnings.catch_warnings(action="error"):
            pattern = re.compile(node.as_(str), re.M)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise node.error(f"this is not a regular expression of Python's: {error}") from None
    if pattern.groups != 1:
        raise node.error(r"it needs one group around the number, as in 'events: +(\d+)'")
    return pattern


def _place(name: str, node: Node) -> PurePosixPath:
    place = PurePosixPath(name)
    if place.root != "/" or ".." in place.parts or "\0" in name:
        raise node.error('expected a whole path in the guest, in quotes, such as "/etc/hosts"')
    for ours in _RESERVED:
        if place.is_relative_to(ours) or PurePosixPath(ours).is_relative_to(place):
            raise node.error(f"kvmeter needs {ours} for itself: choose another place")
    return place


def _files(listed: Node) -> Iterator[tuple[PurePosixPath, Path]]:
    """Each file with its place in the guest."""
    for item in listed.items():
        if isinstance(item.value, dict):
            yield from ((_place(name, each), each.file()) for name, each in item.entries().items())
        else:
            yield WORK / item.file().name, item.file()


def _command(name: str, node: Node) -> Workload:
    node.allow(("command", "setup", "files", "operations", "operations_pattern", "batch"))
    made = Workload(
        name,
        "command",
        emulated_batch=1,
        hardware_batch=1,
        arguments=(("run", node.required("command").filled_text()),),
        operations_per_run=node.get("operations", 1).count(),
        files=tuple(_files(node.get("files", []))),
    )
    if "operations_pattern" not in node.value:
        return made
    if "operations" in node.value:
        raise node.error("give operations or operations_pattern, not both")
    pattern = _pattern(node.required("operations_pattern"))
    return replace(made.variant(name, keep_output="1"), operations_pattern=pattern)


def _variant(name: str, node: Node) -> Workload:
    if "kind" not in node.value:
        raise node.error("a workload needs a command, or the kind that it is a form of")
    base = workloads.BUILT_IN[node.required("kind").one_of("workload", workloads.BUILT_IN)]
    takes = workloads.ARGUMENTS[base.kind]
    node.allow(("kind", "setup", "batch", *takes))
    return base.variant(name, **{k: _argument(v) for k, v in node.entries().items() if k in takes})


def _own_workload(name: str, node: Node) -> Workload:
    made = _command(name, node) if "command" in node.as_(dict) else _variant(name, node)
    if "setup" in node.value:
        made = replace(made, setup=node.required("setup").filled_text())
    if "batch" in node.value:
        batch = node.required("batch").count()
        return replace(made, emulated_batch=batch, hardware_batch=batch)
    return made


def _check_places(own: list[tuple[Node, Workload]]) -> None:
    """All workloads share one guest, in which a file would silently take another's place."""
    files = [(node, *each) for node, workload in own for each in workload.files]
    taken = {WORK / name: Path(name) for name in _OUR_PROGRAMS}
    for node, place, file in files:
        if taken.setdefault(place, file) != file:
            name = place.name if place.parent == WORK else place
            raise node.required("files").error(f"another file is named {name}: rename it")
    for node, place, _ in files:
        for outer in place.parents:
            if outer in taken and taken[outer].is_file():
                raise node.required("files").error(f"{place} cannot be inside the file {outer}")


def parse_workloads(root: Node) -> tuple[Workload, ...]:
    own = root.get("workload", {}).entries()
    known = workloads.BUILT_IN | {name: _own_workload(name, node) for name, node in own.items()}
    listed = root.required("workloads")
    names = [item.one_of("workload", known) for item in listed.items()]
    if not 0 < len(names) <= MAX_WORKLOADS:
        raise listed.error(f"give from 1 to {MAX_WORKLOADS}")
    for name in names:
        if names.count(name) > 1:
            raise listed.error(f"{name} is there twice")
    for name in own.keys() - names:
        raise own[name].error("it would not run: add it to workloads")
    _check_places([(node, known[name]) for name, node in own.items()])
    return tuple(known[name] for name in names)
