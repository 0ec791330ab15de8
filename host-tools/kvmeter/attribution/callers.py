# SPDX-License-Identifier: GPL-2.0-or-later
"""Find the callers in a sample's stack: by Linux's ORC tables, or else by guessing."""

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

from kvmeter.attribution.memory import UnreadableError
from kvmeter.attribution.orc import Orc
from kvmeter.attribution.samples import Sample
from kvmeter.attribution.symbols import Symbol

MOST_CALLERS = 8
# Each further guess is more likely to be left over from an earlier call.
MOST_GUESSES = 4
GUESS_MARK = "?"
_WORD = 8
_REMEMBERED = 1 << 16

FunctionAt = Callable[[int], Symbol | None]


class Unwinder:
    def __init__(self, function_at: FunctionAt, orc: Orc | None = None) -> None:
        self._function_at = lru_cache(_REMEMBERED)(function_at)
        self._frame_at = lru_cache(_REMEMBERED)(orc.frame_at) if orc else None

    def callers(self, sample: Sample) -> tuple[str, ...]:
        """The nearest comes first."""
        return tuple(islice(self._unwind(sample), MOST_CALLERS))

    def _unwind(self, sample: Sample) -> Iterator[str]:
        def word(at: int) -> int:
            return int.from_bytes(sample.stack[max(at, 0) : max(at + _WORD, 0)], "little")

        # Both are offsets into the sample's stack.
        top, frame_pointer = 0, sample.frame_pointer - sample.stack_pointer
        address = sample.address
        function = self._function_at(address)
        while function and self._frame_at:
            try:
                frame = self._frame_at(address, function)
            except UnreadableError:
                break
            if not frame:
                return
            end = frame.end + (frame_pointer if frame.is_from_frame_pointer else top)
            if not top < end <= len(sample.stack):
                return
            if frame.saved_frame_pointer is not None:
                frame_pointer = word(end + frame.saved_frame_pointer) - sample.stack_pointer
            # A call may be the last instruction of its function.
            top, address = end, word(end - _WORD) - 1
            if function := self._function_at(address):
                yield function.name
        yield from islice(self._guess(sample.stack[top:]), MOST_GUESSES)

    def _guess(self, stack: bytes) -> Iterator[str]:
        """A pointer to the start of a function is no return address."""
        for (word,) in struct.iter_unpack("<Q", stack[: len(stack) - len(stack) % _WORD]):
            if (function := self._function_at(word)) and function.address != word:
                yield function.name + GUESS_MARK
