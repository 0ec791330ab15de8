# SPDX-License-Identifier: GPL-2.0-or-later
"""Find a suite's files, and pick tests from it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.cache import data_directory
from kvmeter.build.stack import Stack
from kvmeter.errors import KvmeterError, unknown_name
from kvmeter.suites.config import Section, parse_sections
from kvmeter.suites.settings import read_settings
from kvmeter.suites.shell import NeedsShellError, Shell
from kvmeter.suites.text_file import read_assignments, read_lines

_CONFIG = "unittests.cfg"


@dataclass(frozen=True)
class Suite:
    root: Path
    sections: Sequence[Section]
    # Called late, since our own images may have to be built.
    images: Callable[[], Path]
    # What upstream's configure wrote to config.mak, over its defaults.
    variables: Mapping[str, str]

    def select(self, names: Sequence[str], groups: Sequence[str]) -> list[Section]:
        """In file order. Given both names and groups, a test must match both."""
        known_names = [section.name for section in self.sections]
        known_groups = sorted({group for section in self.sections for group in section.groups})
        for what, wanted, known in (("test", names, known_names), ("group", groups, known_groups)):
            for name in wanted:
                if not known:
                    raise KvmeterError(f"unknown {what} {name!r}: this suite has no {what}s")
                if name not in known:
                    raise unknown_name(what, name, known)
        chosen = [
            section
            for section in self.sections
            if (not names or section.name in names)
            and (not groups or set(groups) & set(section.groups))
        ]
        if not chosen:
            raise KvmeterError(f"no test of {', '.join(names)} is in {' or '.join(groups)}")
        return chosen


def _load(root: Path, config: Path, images: Callable[[], Path]) -> Suite:
    sections = parse_sections(read_lines(config))
    if not sections:
        raise KvmeterError(f"{config} has no tests: each starts with a [name] line")
    # Refuse a bad value now, and not when its test's turn has come.
    for section in sections:
        with suppress(NeedsShellError):
            read_settings(section, Shell())
    variables = {"ARCH": "x86_64", "TARGET": "qemu", "ENVIRON_DEFAULT": "yes"}
    if (root / "config.mak").exists():
        variables |= read_assignments(root / "config.mak")
    return Suite(root, sections, images, variables)


def own_suite(stack: Stack) -> Suite:
    root = data_directory("guest-tests") / "bare"
    return _load(root, root / _CONFIG, lambda: stack.bare_guests)


def users_suite(root: Path) -> Suite:
    """A kvm-unit-tests tree, or any directory with unittests.cfg beside its images."""
    images = next((path for path in (root / "x86", root) if (path / _CONFIG).exists()), None)
    if images is None:
        raise KvmeterError(
            f"--suite {root} has no x86/{_CONFIG}: give the top of a built kvm-unit-tests tree"
        )
    is_in_tree = images == root and root.resolve().name == "x86"
    return _load(root.resolve().parent if is_in_tree else root, images / _CONFIG, lambda: images)
