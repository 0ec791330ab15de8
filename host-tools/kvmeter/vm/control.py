# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands that the QEMU patches add."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline
from kvmeter.vm.qmp import Monitor, NoSuchCommandError

_POLL_SECONDS = 0.1


def _execute(qmp: Monitor, command: str, arguments: Mapping[str, object] | None = None) -> Any:
    try:
        return qmp.execute(command, arguments)
    except NoSuchCommandError:
        raise NoSuchCommandError(
            f"the QEMU at {qmp.name} lacks the kvmeter patches (it has no {command}): "
            "run the guest on the one that kvmeter build makes"
        ) from None


def query(qmp: Monitor) -> dict[str, Any]:
    return dict(_execute(qmp, "x-query-kvmeter"))


def set_observation(
    qmp: Monitor,
    *,
    traps: Sequence[str] | None = None,
    budget: int | None = None,
    timing: bool | None = None,
    vcpus: Sequence[int] | None = None,
) -> None:
    """What is None stays as it is. No `vcpus` means all."""
    given = {"traps": traps, "budget": budget, "timing": timing, "vcpus": vcpus or None}
    _execute(qmp, "x-kvmeter-set", {k: v for k, v in given.items() if v is not None})


def wait_for_budget(qmp: Monitor, vcpus: Sequence[int], deadline: Deadline) -> None:
    """Wait until the vCPUs have spent their budget, or time is up."""
    while not deadline.passed and any(
        vcpu["effective"]["traps"]
        for vcpu in query(qmp)["vcpus"]
        if not vcpus or vcpu["index"] in vcpus
    ):
        time.sleep(_POLL_SECONDS)


def set_mask(qmp: Monitor, features: Sequence[str]) -> None:
    _execute(qmp, "x-kvmeter-set-cpuid-mask", {"features": list(features)})


def reset(qmp: Monitor) -> None:
    """Reset the guest, and wait until that is done and any pending mask is in effect."""
    query(qmp)
    qmp.reset()
    deadline = Deadline(qmp.seconds)
    while "pending" in query(qmp)["cpuid-mask"]:
        if deadline.passed:
            raise KvmeterError(f"the VM at {qmp.name} did not reset within {qmp.seconds:g} s")
        time.sleep(_POLL_SECONDS / 5)
