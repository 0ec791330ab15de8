# SPDX-License-Identifier: GPL-2.0-or-later
"""What a guest has printed. Only the end is kept, since the guest decides how much there is."""

from kvmeter.hosts.base import Sink

KEPT_BYTES = 1 << 20


class Console:
    def __init__(self, copy_to: Sink | None = None) -> None:
        self._copy_to = copy_to
        self._kept = bytearray()
        self._searched = 0
        self.lost_bytes = 0

    def write(self, data: bytes) -> None:
        if self._copy_to:
            self._copy_to(data)
        self._kept += data.replace(b"\r", b"")
        if (excess := len(self._kept) - KEPT_BYTES) > 0:
            del self._kept[:excess]
            self._searched = max(self._searched - excess, 0)
            self.lost_bytes += excess

    def take(self, text: str) -> bool:
        """Whether `text` has come since the last text that was taken."""
        wanted = text.replace("\r", "").encode(errors="surrogateescape")
        found = self._kept.find(wanted, self._searched)
        if found >= 0:
            self._searched = found + len(wanted)
        return found >= 0

    def skip(self) -> None:
        """Have `take` look only at what comes from now on."""
        self._searched = len(self._kept)

    @property
    def text(self) -> str:
        return self._kept.decode(errors="replace")

    @property
    def last_line(self) -> str:
        return self.text.rstrip().rpartition("\n")[2]
