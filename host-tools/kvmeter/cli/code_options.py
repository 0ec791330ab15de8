# SPDX-License-Identifier: GPL-2.0-or-later
"""The options that ask for the guest code behind the exits, and for its names."""

from pathlib import Path

import click

from kvmeter.attribution.wishes import CodeWishes, checked_wishes
from kvmeter.cli.options import PATH, option_group

_BY_CODE = click.option(
    "--by-code", is_flag=True, help="Also give the exits by the guest code that made them."
)
_SYMBOLS = click.option(
    "--symbols",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Name that code from an ELF file, a System.map or a copy of /proc/kallsyms. "
    "May be repeated.",
)
_GUEST_MEMORY = click.option(
    "--guest-memory", is_flag=True, help="Name a Linux guest's kernel code from its own memory."
)
_FLAME = click.option(
    "--flame",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Write a flame graph to FILE.html, or folded stacks to FILE.folded. May be repeated.",
)


def _wishes(
    by_code: bool, symbols: tuple[Path, ...], guest_memory: bool, flame: tuple[Path, ...]
) -> CodeWishes | None:
    if not (by_code or symbols or guest_memory or flame):
        return None
    return checked_wishes(symbols, guest_memory, flame)


def _for_top(by_code: bool, symbols: tuple[Path, ...], guest_memory: bool) -> CodeWishes | None:
    return _wishes(by_code, symbols, guest_memory, ())


def _for_doctor(symbols: tuple[Path, ...], guest_memory: bool) -> CodeWishes | None:
    return _wishes(False, symbols, guest_memory, ())


# Each gives `code`, which is None unless one of its options is used.
code_options = option_group("code", _wishes, _BY_CODE, _SYMBOLS, _GUEST_MEMORY, _FLAME)
top_code_options = option_group("code", _for_top, _BY_CODE, _SYMBOLS, _GUEST_MEMORY)
doctor_code_options = option_group("code", _for_doctor, _SYMBOLS, _GUEST_MEMORY)
