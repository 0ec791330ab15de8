# SPDX-License-Identifier: GPL-2.0-or-later
"""Sample a running VM of this machine, one interval at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from kvmeter.attribution.kernel_image import kernel_image
from kvmeter.attribution.linux import linux_kernels
from kvmeter.attribution.memory import LocalMemory, UnreadableError
from kvmeter.attribution.naming import Namer
from kvmeter.attribution.sampling import CannotSampleError, local_reader
from kvmeter.attribution.stacks import unsampled, with_stacks, without_processes
from kvmeter.attribution.symbol_files import SymbolFile
from kvmeter.attribution.tasks import task_layout
from kvmeter.counters.code import Code
from kvmeter.counters.sources.debugfs import TRAPS_PARAMETER
from kvmeter.counters.sources.processes import LocalProcess


class LiveStacks:
    """Only for a VM whose memory the user lets us read, because a stack is a part of it."""

    def __init__(self, process: LocalProcess, namer: Namer, files: Sequence[SymbolFile]) -> None:
        self._process, self._namer, self._files = process, namer, files
        self._image = kernel_image(files)
        # KVM must know where the names are before the first interval. Later, the namer searches.
        if TRAPS_PARAMETER.exists() and not self._image:
            with suppress(UnreadableError):
                kernels = linux_kernels(LocalMemory(process.pid))
                namer.kernel = next((kernel for kernel in kernels if kernel.symbols), None)

    @contextmanager
    def sampling(self) -> Iterator[Callable[[Code], Code]]:
        """After the block, give the function what the namer has named."""
        if not TRAPS_PARAMETER.exists():
            yield lambda code: code
            return
        tasks, obstacle = None, None
        try:
            if kernel := self._image or self._namer.kernel:
                tasks = task_layout(kernel)
        except UnreadableError as error:
            obstacle = error

        def add_stacks(code: Code) -> Code:
            code = with_stacks(code, samples, self._namer, self._files, self._image)
            return without_processes(code, obstacle) if obstacle else code

        with ExitStack() as stack:
            try:
                samples = stack.enter_context(local_reader(self._process, tasks))
            except CannotSampleError as error:
                cause = error
                yield lambda code: unsampled(code, cause)
            else:
                yield add_stacks
