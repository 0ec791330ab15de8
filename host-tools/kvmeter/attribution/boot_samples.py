# SPDX-License-Identifier: GPL-2.0-or-later
"""Sample a guest that we boot, and tell KVM where its process names are once its Linux is up."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from kvmeter.attribution.host_reader import HostReader, host_reader
from kvmeter.attribution.kernel_image import kernel_image
from kvmeter.attribution.linux import linux_kernels
from kvmeter.attribution.memory import UnreadableError, VmmMemory
from kvmeter.attribution.naming import Namer
from kvmeter.attribution.sampling import CannotSampleError
from kvmeter.attribution.stacks import unsampled, with_stacks, without_processes
from kvmeter.attribution.symbol_files import SymbolFile
from kvmeter.attribution.tasks import task_layout
from kvmeter.counters.code import UPPER_HALF, Code
from kvmeter.counters.sources.debugfs import TRAPS_PARAMETER
from kvmeter.hosts.base import Deadline
from kvmeter.vm.guest import Guest
from kvmeter.vm.qmp import RefusedError

# The guest is ours, and is run for its counts. So a short storm may get more samples.
DENSE_PERIOD = 16
_MOST_SEARCHES = 30


class _Boot:
    def __init__(
        self,
        guest: Guest,
        reader: HostReader,
        memory: Callable[[], VmmMemory],
        files: Sequence[SymbolFile],
    ) -> None:
        self._guest, self._reader = guest, reader
        self._memory, self._files = memory, files
        self._searches_left, self._next_search = _MOST_SEARCHES, Deadline(0)
        self._obstacle: str | None = "its kernel was not found while it ran"
        self._image = kernel_image(files)
        reader.set(DENSE_PERIOD)
        if self._image:
            self._search()

    def poll(self) -> None:
        self._reader.fetch()
        is_due = self._searches_left and self._next_search.passed
        if not is_due or all(address < UPPER_HALF for _, address in self._reader.samples.places):
            return
        # Or a quick guest would have done its work before we have read its symbols.
        self._guest.qmp.execute("stop")
        start = time.monotonic()
        self._search()
        self._next_search = Deadline(time.monotonic() - start)
        # The guest may have ended just before it was stopped.
        with suppress(RefusedError):
            self._guest.qmp.execute("cont")

    def _search(self) -> None:
        self._searches_left -= 1
        try:
            if kernel := self._image or next(linux_kernels(self._memory()), None):
                self._searches_left = 0
                self._reader.set(DENSE_PERIOD, task_layout(kernel))
                self._obstacle = None
        except UnreadableError as error:
            self._obstacle = str(error)

    def add_stacks(self, code: Code, namer: Namer) -> Code:
        code = with_stacks(code, self._reader.finish(), namer, self._files, self._image)
        return without_processes(code, self._obstacle) if self._obstacle and namer.kernel else code


@contextmanager
def sampling_boot(
    guest: Guest,
    pid: int,
    memory: Callable[[], VmmMemory],
    files: Sequence[SymbolFile],
) -> Iterator[Callable[[Code, Namer], Code]]:
    """Enter it before the guest's first instruction. `memory` must give what is there now."""
    if guest.host.run(["test", "-e", str(TRAPS_PARAMETER)]).status:
        yield lambda code, _: code
        return
    with ExitStack() as stack:
        try:
            reader = stack.enter_context(host_reader(guest.host, pid))
        except CannotSampleError as error:
            cause = error
            yield lambda code, _: unsampled(code, cause)
            return
        boot = _Boot(guest, reader, memory, files)
        guest.while_waiting = boot.poll
        yield boot.add_stacks
