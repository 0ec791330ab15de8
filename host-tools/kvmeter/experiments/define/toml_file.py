# SPDX-License-Identifier: GPL-2.0-or-later
"""A TOML file that people write, whose mistakes are named with their line."""

import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

from kvmeter.errors import KvmeterError, LocatedError, unknown_name
from kvmeter.text import decode, read_regular

MAX_BYTES = 64 * 1024
_T = TypeVar("_T")
_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list in [ ]",
    dict: "a table",
}


@dataclass(frozen=True)
class Node:
    """A value of the file, which knows where it stands."""

    path: Path
    text: str
    keys: tuple[str | int, ...]
    value: Any

    def _line(self) -> int | None:
        """tomllib keeps no positions: find the first line after which the key exists."""
        lines = self.text.split("\n")
        named = next((key for key in reversed(self.keys) if isinstance(key, str)), None)
        for number, line in enumerate(lines):
            if named is not None and named in line and not line.lstrip().startswith("#"):
                for end in range(number + 1, len(lines) + 1):
                    try:
                        tree: Any = tomllib.loads("\n".join(lines[:end]))
                        reduce(getitem, self.keys, tree)
                        return number + 1
                    except tomllib.TOMLDecodeError:
                        continue
                    except (LookupError, TypeError):
                        break
        return None

    def error(self, cause: object) -> KvmeterError:
        name = ".".join(key for key in self.keys if isinstance(key, str))
        return LocatedError(self.path, self._line(), f"{name}: {cause}" if name else cause)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except LocatedError:
            raise
        except KvmeterError as error:
            raise self.error(error) from error

    def _child(self, key: str | int, value: Any) -> "Node":
        return Node(self.path, self.text, (*self.keys, key), value)

    def as_(self, kind: type[_T]) -> _T:
        value = float(self.value) if kind is float and type(self.value) is int else self.value
        if isinstance(value, str) and "\0" in value:
            raise self.error("text cannot hold a NUL")
        # To isinstance, true is a number.
        if not isinstance(value, kind) or type(value) is not kind:
            raise self.error(f"expected {_KINDS[kind]}, not {str(self.value)[:40]!r}")
        return value

    def count(self, least: int = 1) -> int:
        if not least <= self.as_(int) <= 10**12:
            raise self.error(f"expected a number from {least} to 10^12, not {self.value}")
        return self.as_(int)

    def filled_text(self) -> str:
        if not self.as_(str).strip():
            raise self.error("it is empty")
        return self.as_(str)

    def file(self) -> Path:
        """A file or a directory that exists, named from where this file is."""
        try:
            path = self.path.parent / Path(self.as_(str)).expanduser()
            if not path.is_file() and not path.is_dir():
                cause = "is a pipe, a socket or a device" if path.exists() else "does not exist"
                raise self.error(f"{path} {cause}")
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", str(error))
            raise self.error(f"cannot open {self.value[:80]}: {cause}") from None
        # A link keeps its own name, since the command uses that.
        return path.absolute() if path.is_symlink() else path.resolve()

    def one_of(self, what: str, known: Collection[str]) -> str:
        if self.as_(str) not in known:
            raise self.error(unknown_name(what, self.value, known))
        return self.as_(str)

    def get(self, key: str, default: object) -> "Node":
        return self._child(key, self.as_(dict).get(key, default))

    def required(self, key: str) -> "Node":
        if key not in self.as_(dict):
            raise self.error(f"{key} is missing")
        return self.get(key, None)

    def entries(self) -> dict[str, "Node"]:
        return {key: self._child(key, value) for key, value in self.as_(dict).items()}

    def items(self) -> list["Node"]:
        """A lone value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        return [self._child(index, value) for index, value in enumerate(self.value)]

    def allow(self, known: Collection[str]) -> None:
        for key, node in self.entries().items():
            if key not in known:
                raise node.error(unknown_name("key", key, known))


def parse_toml(path: Path, content: bytes) -> Node:
    text = decode(path, content).rstrip("\x1a")
    try:
        return Node(path, text, (), tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        match = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", str(error), re.S)
        if not match:
            raise KvmeterError(f"{path} is not TOML: {error}") from None
        line = text.split("\n")[int(match[2]) - 1].strip()[:60]
        hint = "; text needs plain double quotes" if match[1] == "Invalid value" else ""
        raise LocatedError(path, int(match[2]), f"{match[1]} in {line!r}{hint}") from None


def read_toml(path: Path) -> Node:
    content = read_regular(path, MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise KvmeterError(f"{path} is larger than {MAX_BYTES // 1024} KiB: is it an experiment?")
    return parse_toml(path, content)
