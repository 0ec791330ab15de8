# SPDX-License-Identifier: GPL-2.0-or-later
"""Whatever comes from a QMP socket gives a reading or a one-line error, and nothing else."""

import json
import socket
import threading
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kvmeter.counters.live import QmpVm, Reading
from kvmeter.errors import KvmeterError
from kvmeter.monitor import switches
from kvmeter.monitor.printer import ReadingPrinter
from kvmeter.monitor.prometheus import VmDigest, metrics
from kvmeter.monitor.top_screen import Screen, View
from kvmeter.vm.qmp import qmp_over
from simulated_qemu import SimulatedVm, serving
from support import PATIENCE, places

GREETING = b'{"QMP": {"version": {}, "capabilities": []}}\n'
PACKED = "x-query-kvmeter-stats"
ODD = [None, True, 0, -1, 2**64 - 1, 10**400, 1.5, "", "7", "a\n\x1b", [], [1], [[]], {}, ...]


class OddVm(SimulatedVm):
    """One value in each answer to `command` is replaced, or for ... removed."""

    command = place = value = None

    def _answer(self, command):
        whole = [super()._answer(command)]
        if command == self.command:
            found = list(places(whole))
            parent, key = found[self.place % len(found)]
            if self.value is not ...:
                parent[key] = self.value
            elif parent is not whole:
                del parent[key]
        return whole[0]


@pytest.fixture
def odd(short_path):
    with serving(OddVm(observed=frozenset({"timing"})), short_path / "vm") as vm:
        yield vm


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["query-stats", "query-cpus-fast", "query-chardev", "x-query-kvmeter", PACKED]),
    st.integers(0, 40) | st.integers(0, 2000),
    st.sampled_from(ODD),
    st.booleans(),
)
def test_any_changed_reply_is_shown_or_refused(
    odd, short_path, capsys, command, place, value, patched
):
    odd.command, odd.place, odd.value, odd.patched = command, place, value, patched
    odd.packs = command == PACKED
    vm = QmpVm(short_path / "vm", PATIENCE)
    with suppress(KvmeterError):
        before = vm.snapshot()
        metrics([VmDigest(per_vcpu=False)(Reading("vm", before))], None)
        reading = Reading("vm", vm.snapshot().since(before))
        ReadingPrinter("table", is_only=True).print(reading)
        Screen({"vm": reading}, View()).lines(80, 24)
        switches.trap(vm, None, (), None, 1, None, "table")
        switches.cpuid(vm, None, False, "table")
    assert "\x1b" not in capsys.readouterr().out


def test_packed_statistics_are_those_of_query_stats(short_path):
    def read(vm):
        with serving(vm, short_path / "vm"):
            # As text, since True equals 1.
            return repr(QmpVm(short_path / "vm", PATIENCE).snapshot().vcpus)

    assert read(SimulatedVm(packs=True)) == read(SimulatedVm())


@given(st.binary(max_size=40) | st.sampled_from(ODD[:-1]).map(lambda v: json.dumps(v).encode()))
def test_bytes_that_are_no_reply_are_an_error(line):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(GREETING + line + b"\n")
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(KvmeterError, match="peer"), qmp_over(ours, "peer", PATIENCE):
            pass


def test_a_late_reply_is_not_taken_for_the_next_one(short_path):
    with serving(SimulatedVm(), short_path / "vm") as vm:
        reply = vm._reply
        with QmpVm(short_path / "vm", PATIENCE).connect() as session:
            gave_up = threading.Event()
            vm._reply = lambda command: gave_up.wait() and reply(command)
            session.monitor.seconds = 0.01
            with pytest.raises(KvmeterError, match="did not answer query-chardev"):
                session.monitor.execute("query-chardev")
            gave_up.set()
            session.monitor.seconds = PATIENCE
            assert session.monitor.execute("query-kvm") == {"enabled": True, "present": True}
