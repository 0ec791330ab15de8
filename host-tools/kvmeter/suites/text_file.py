# SPDX-License-Identifier: GPL-2.0-or-later
"""The lines of a file that people edit, whichever editor saved it."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvmeter.errors import KvmeterError

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# Files that were joined, or pasted from a web page, have these in the middle.
_INVISIBLE = re.compile("[\ufeff\u200b]")


@dataclass(frozen=True)
class Line:
    path: Path
    number: int
    text: str

    def error(self, cause: object) -> KvmeterError:
        return KvmeterError(f"{self.path}, line {self.number}: {cause}")


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    return content.decode(errors="surrogateescape")


def split_lines(path: Path, content: bytes) -> Iterator[Line]:
    """Each line without its outer spaces. Blank lines and comments are left out."""
    texts = re.split(r"\r*\n|\r", _INVISIBLE.sub("", _decode(content)))
    for number, text in enumerate(texts, 1):
        line = Line(path, number, text.strip())
        if line.text and not line.text.startswith("#"):
            if _NOT_TEXT.search(text):
                raise line.error("this is not UTF-8 text: save the file as UTF-8")
            yield line


def read_lines(path: Path) -> Iterator[Line]:
    if path.exists() and not path.is_file():
        raise KvmeterError(f"{path} is not a regular file")
    try:
        return split_lines(path, path.read_bytes())
    except OSError as error:
        raise KvmeterError(f"cannot read {path}: {error.strerror}") from error


def read_assignments(path: Path) -> dict[str, str]:
    """The NAME=VALUE lines of a file. Quotes round a value are dropped, and nothing is run."""
    pattern = re.compile(r"""([A-Za-z_]\w*)\s*=\s*(["']?)(.*)\2""", re.ASCII)
    matches = (pattern.fullmatch(line.text) for line in read_lines(path))
    return {match[1]: match[3] for match in matches if match}
