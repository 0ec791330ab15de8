# SPDX-License-Identifier: GPL-2.0-or-later
"""Where a guest's Linux keeps the name of the running process, for KVM to read at an exit."""

from typing import NamedTuple

from kvmeter.attribution.kernel_image import KernelImage
from kvmeter.attribution.linux import LinuxKernel
from kvmeter.attribution.memory import UnreadableError

# From Linux 6.2 to 6.14, the pointer is the first field of a structure.
_CURRENT = ("current_task", "pcpu_hot")
_TASK_BYTES = 8192
_FIRST_TASK_NAME = b"swapper"


class TaskLayout(NamedTuple):
    # From the GS base to the pointer to the task.
    current: int
    # From the start of the task to its name.
    name: int


def task_layout(kernel: LinuxKernel | KernelImage) -> TaskLayout:
    current = next(filter(None, map(kernel.symbols.address_of, _CURRENT)), None)
    if not current or not (first_task := kernel.symbols.address_of("init_task")):
        raise UnreadableError("its kernel was built without CONFIG_KALLSYMS_ALL")
    if (name := kernel.read(first_task, _TASK_BYTES).find(_FIRST_TASK_NAME)) < 0:
        raise UnreadableError("its first task does not have the usual name")
    return TaskLayout(current, name)
