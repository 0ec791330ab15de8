# SPDX-License-Identifier: GPL-2.0-or-later
"""Ask a host how it is set up, and switch the way that its kernel returns to user mode."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvmeter.errors import KvmeterError
from kvmeter.experiments.run.proof import Observed, parse_observed
from kvmeter.hosts.workspace import Workspace

_FORCE_IRET = "/sys/module/kvmeter/parameters/force_iret"


def describe(workspace: Workspace, files: Sequence[str] = ()) -> Observed:
    """What the host says of itself, with the first line of each of `files` that it has."""
    workspace.install(workspace.stack.linux_programs / "bin/describe-system")
    return parse_observed(workspace.shell(shlex.join(["describe-system", *files])))


def host_iret_obstacle(workspace: Workspace) -> str | None:
    observed = describe(workspace)
    if "kvmeter.force_iret" not in observed:
        return "its kernel lacks guest-tests/kernel-patches"
    if "fred" in observed["flags"].split():
        return "it uses FRED"
    is_locked = workspace.host.run(["test", "-w", _FORCE_IRET]).status
    return "only root can switch that" if is_locked else None


@contextmanager
def host_iret(workspace: Workspace, wanted: bool | None, observed: Observed) -> Iterator[None]:
    """Switch the host's kernel for a while, and put what it then says into `observed`."""
    before = observed.get("kvmeter.force_iret", "0")
    if wanted is None or before == str(int(wanted)):
        yield
        return
    try:
        complaint = workspace.shell(f"echo {int(wanted)} >{_FORCE_IRET}")
        observed |= describe(workspace)
        if observed.get("kvmeter.force_iret", before) == before:
            raise KvmeterError(f"cannot switch the host's IRET: {complaint.strip()}")
        yield
    finally:
        workspace.shell(f"echo {before} >{_FORCE_IRET}")
