# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands that the QEMU patches add."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline
from kvmeter.vm.qmp import NoSuchCommandError, Qmp

_POLL_SECONDS = 0.1


def _execute(qmp: Qmp, command: str, arguments: Mapping[str, object] | None = None) -> Any:
    try:
        return qmp.execute(command, arguments)
    except NoSuchCommandError:
        raise NoSuchCommandError(
            f"the QEMU at {qmp.name} lacks the kvmeter patches (it has no {command}): "
            "run the guest on the one that kvmeter build makes"
        ) from None


def query(qmp: Qmp) -> dict[str, Any]:
    return dict(_execute(qmp, "x-query-kvmeter"))


def set_observation(
    qmp: Qmp,
    *,
    traps: Sequence[str] | None = None,
    budget: int | None = None,
    timing: bool | None = None,
    vcpus: Sequence[int] | None = None,
) -> None:
    """What is None stays as it is. No `vcpus` means all."""
    given = {"traps": traps, "budget": budget, "timing": timing, "vcpus": vcpus or None}
    _execute(qmp, "x-kvmeter-set", {k: v for k, v in given.items() if v is not None})


def wait_for_budget(qmp: Qmp, vcpus: Sequence[int], deadline: Deadline) -> None:
    """Wait until the vCPUs have spent their budget, or time is up."""
    while not deadline.passed and any(
        vcpu["effective"]["traps"]
        for vcpu in query(qmp)["vcpus"]
        if not vcpus or vcpu["index"] in vcpus
    ):
        time.sleep(_POLL_SECONDS)


def set_mask(qmp: Qmp, features: Sequence[str]) -> None:
    _execute(qmp, "x-kvmeter-set-cpuid-mask", {"features": list(features)})


def reset(qmp: Qmp) -> None:
    """Reset the guest, and wait until that is done and any pending mask is in effect."""
    query(qmp)
    qmp.events()
    qmp.execute("system_reset")
    deadline = Deadline(qmp.seconds)
    while not deadline.passed:
        events = {event["event"] for event in qmp.events()}
        if "SHUTDOWN" in events:
            raise KvmeterError(f"the VM at {qmp.name} shut down instead of resetting")
        if "RESET" in events and "pending" not in query(qmp)["cpuid-mask"]:
            return
        time.sleep(_POLL_SECONDS / 5)
    raise KvmeterError(f"the VM at {qmp.name} did not reset within {qmp.seconds:g} s")
