# SPDX-License-Identifier: GPL-2.0-or-later
"""Watch a lab's console for signs that its kernel is unwell."""

import re
from pathlib import Path

_TROUBLE = re.compile(
    rb"WARNING:|BUG:|kernel BUG|Oops|Kernel panic|general protection fault|UBSAN:"
    rb"|INFO: .*(stall|blocked for|lock)|Out of memory"
)


class KernelLog:
    def __init__(self, console: Path) -> None:
        self._console = console
        self._checked = 0

    def _unchecked(self) -> bytes:
        with self._console.open("rb") as file:
            file.seek(self._checked)
            return file.read()

    def tail(self) -> str:
        return "\n".join(self._console.read_text(errors="replace").splitlines()[-15:])

    def shows(self, text: str) -> bool:
        return text.encode() in self._unchecked()

    def has_trouble(self) -> bool:
        return bool(_TROUBLE.search(self._unchecked()))

    def take_lines(self) -> bytes:
        """The whole lines that are new. Any trouble in them counts as reported."""
        text = self._unchecked()
        length = text.rfind(b"\n") + 1
        self._checked += length
        return text[:length]

    def take_trouble(self) -> str:
        """The log from its first new sign of trouble on, or nothing. Each is reported once."""
        text = self._unchecked()
        if match := _TROUBLE.search(text):
            self._checked += len(text)
            lines = text[text.rfind(b"\n", 0, match.start()) + 1 :].splitlines()
            return b"\n".join(lines[:60]).decode(errors="replace")
        self._checked += text.rfind(b"\n") + 1
        return ""
