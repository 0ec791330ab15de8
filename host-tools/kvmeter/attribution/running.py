# SPDX-License-Identifier: GPL-2.0-or-later
"""The exits of a running VM by code, with names."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from kvmeter.attribution.live_samples import LiveStacks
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
        self._namer: tuple[int, Namer, LiveStacks | None] | None = None

    def interval(self, seconds: float) -> Snapshot:
        try:
            return self._named(partial(super().interval, seconds))
        except NoCodeError as error:
            if not self._code_is_optional:
                raise
            self.by_code = False
            return replace(super().interval(seconds), code=Code((), notes=(f"kvmeter {error}.",)))

    def around(self, action: Callable[[], object]) -> Snapshot:
        return self._named(partial(super().around, action))

    def _named(self, measure: Callable[[], Snapshot]) -> Snapshot:
        if not self.by_code or not (process := self.vm.process()):
            return measure()
        # A VM that has restarted has another process, and other memory.
        if not self._namer or self._namer[0] != process.pid:
            memory = LocalMemory(process.pid) if self._wishes.guest_memory else None
            namer = Namer(self._wishes.files, memory)
            stacks = LiveStacks(process, namer, self._wishes.files) if memory else None
            self._namer = process.pid, namer, stacks
        _, namer, stacks = self._namer
        with stacks.sampling() if stacks else nullcontext() as add_stacks:
            snapshot = measure()
        if not snapshot.code:
            return snapshot
        code = namer.named(snapshot.code)
        return replace(snapshot, code=add_stacks(code) if add_stacks else code)
