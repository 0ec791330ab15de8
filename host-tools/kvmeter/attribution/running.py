# SPDX-License-Identifier: GPL-2.0-or-later
"""The exits of a running VM by code, with names."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvmeter.attribution.memory import LocalMemory
from kvmeter.attribution.naming import Namer
from kvmeter.attribution.wishes import CodeWishes
from kvmeter.counters.code import Code
from kvmeter.counters.live import Sampler, Snapshot, Vm
from kvmeter.counters.sampling import NoCodeError


class CodeSampler(Sampler):
    """A Sampler whose differences have `code`, for as long as `by_code` stays set.

    If `code_is_optional` and no tracer can give it, it has no rows, and a note that says why.
    """

    def __init__(
        self, vm: Vm, code: CodeWishes, code_is_optional: bool = False, **options: Any
    ) -> None:
        super().__init__(vm, **options)
        self.by_code = True
        self._wishes, self._code_is_optional = code, code_is_optional
        self._namer: tuple[int, Namer] | None = None

    def interval(self, seconds: float) -> Snapshot:
        try:
            return self._named(super().interval(seconds))
        except NoCodeError as error:
            if not self._code_is_optional:
                raise
            self.by_code = False
            return replace(super().interval(seconds), code=Code((), notes=(f"kvmeter {error}.",)))

    def around(self, action: Callable[[], object]) -> Snapshot:
        return self._named(super().around(action))

    def _named(self, snapshot: Snapshot) -> Snapshot:
        if not snapshot.code or not (process := self.vm.process()):
            return snapshot
        # A VM that has restarted has another process, and other memory.
        if not self._namer or self._namer[0] != process.pid:
            memory = LocalMemory(process.pid) if self._wishes.guest_memory else None
            self._namer = process.pid, Namer(self._wishes.files, memory)
        return replace(snapshot, code=self._namer[1].named(snapshot.code))
