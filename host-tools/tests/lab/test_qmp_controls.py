# SPDX-License-Identifier: GPL-2.0-or-later
"""x-kvmeter-set, x-query-kvmeter and their other forms."""

import json
import re

import pytest
from checks import AT_START, EVENTS_PER_ROUND, assert_reasons_sum_to_exits
from kvmeter.counters.counting import count
from kvmeter.counters.sources.qmp import QmpSource
from kvmeter.errors import KvmeterError
from kvmeter.vm import control
from kvmeter.vm.guest import start_guest
from kvmeter.vm.qmp import RefusedError
from support import PATIENCE, guest_spec, hmp, in_labs, load_kvm, plug_vcpu, wait_for

ONE_BOOT = EVENTS_PER_ROUND["cr3_writes"] + AT_START["cr3_writes"]


def effective(guest):
    return [vcpu["effective"] for vcpu in control.query(guest.qmp)["vcpus"]]


def state(traps=(), budget=0, timing=False):
    return {"traps": list(traps), "budget": budget, "timing": timing}


def boot_again(guest):
    control.reset(guest.qmp)
    wait_for(guest, "SUMMARY")
    return QmpSource(guest.qmp).snapshot()


@in_labs("intel", "amd")
def test_traps_survive_a_reset_and_a_partial_count_says_so(lab):
    with start_guest(lab, guest_spec("counts", "stay"), one_boot=False) as guest:
        wait_for(guest, "SUMMARY")
        control.set_observation(guest.qmp, traps=["cr3"])
        first = boot_again(guest)
        second = boot_again(guest)
        control.set_observation(guest.qmp, traps=[])
        off = QmpSource(guest.qmp).snapshot()
        third = boot_again(guest)

    def seen(snapshot):
        return snapshot.vcpus[0].counter("cr3_writes"), snapshot.vcpus[0].coverage("cr3")

    assert first.host == lab.info
    assert seen(first) == (ONE_BOOT, "partial")
    assert seen(second.since(first)) == (ONE_BOOT, "full")
    assert seen(third.since(off)) == (None, "none")
    assert seen(third.since(first)) == (ONE_BOOT, "partial")
    assert second.since(first).interval_ns > 0


@in_labs("intel", "amd")
def test_a_budget_is_spent_exactly(lab):
    with start_guest(lab, guest_spec("counts", "stay"), paused=True) as guest:
        control.set_observation(guest.qmp, traps=["cr3"], budget=50)
        assert effective(guest) == [state(["cr3"], 50)]
        guest.qmp.execute("cont")
        wait_for(guest, "SUMMARY: 1 tests\n")
        assert effective(guest) == [state()]
        (vcpu,) = QmpSource(guest.qmp).snapshot().vcpus
    assert vcpu.counter("exit_cr3_write") == vcpu.counter("induced_exits_cr3_write") == 50
    # The guest's second write is one that faults.
    assert (vcpu.counter("cr3_writes"), vcpu.coverage("cr3")) == (49, "partial")
    assert vcpu.counter("trapped_ns") > 0


@in_labs("amd")
def test_one_vcpu_from_the_command_line(lab):
    spec = guest_spec("counts", smp=2, traps=("cr3",), accelerator=("x-kvmeter-vcpus=1",))
    run = count(lab, spec, seconds=PATIENCE)
    assert [vcpu.counter("cr3_writes") for vcpu in run.snapshot.vcpus] == [None, 2 * 172 + 1]


@in_labs("amd")
def test_settings_reach_a_hot_plugged_vcpu(lab):
    with start_guest(lab, guest_spec("counts", "stay", max_cpus=2), one_boot=False) as guest:
        wait_for(guest, "SUMMARY")
        control.set_observation(guest.qmp, traps=["cr3"], timing=True)
        plug_vcpu(guest)
        assert effective(guest) == [state(["cr3"], timing=True)] * 2
        plugged = boot_again(guest).vcpus[1]
    assert (plugged.counter("cr3_writes"), plugged.coverage("cr3")) == (2 * 172 + 1, "full")


@in_labs("amd")
def test_hmp_twins_and_refusals(lab):
    with start_guest(lab, guest_spec("counts", "stay", smp=2, regions=True)) as guest:
        wait_for(guest, "SUMMARY")
        assert hmp(guest, "x_kvmeter_set traps=cr3,invlpg budget=9 vcpus=1") == ""
        assert hmp(guest, "x_kvmeter_set timing=on") == ""
        wanted = [state(timing=True), state(["cr3", "invlpg"], 9, timing=True)]
        assert effective(guest) == wanted
        assert "effective: traps=cr3,invlpg budget=9 timing=on" in hmp(guest, "info kvmeter")
        assert "exit_hypercall: 62" in hmp(guest, "info kvmeter-regions")
        assert "exit_hypercall (cumulative): 31" in hmp(guest, "info stats vcpu")

        for settings, complaint in {
            "traps=cr4": "cannot trap 'cr4'",
            "traps=none vcpus=0,2": "there is no vCPU 2",
            "budget=5": "a budget needs events",
            "traps=cr3 budget=-1": "'-1' is not a number",
            "timing=maybe": "expects 'on' or 'off'",
            "speed=1": "unknown setting 'speed'",
            "cr3": "expected name=value",
        }.items():
            assert complaint in hmp(guest, f"x_kvmeter_set {settings}")
        assert effective(guest) == wanted


@in_labs("amd")
def test_polling_never_interrupts_the_guest(lab):
    with start_guest(lab, guest_spec("misbehave", "spin")) as guest:
        wait_for(guest, "misbehaving\n")
        source = QmpSource(guest.qmp)
        returns_to_qemu = [source.snapshot().vcpus[0].counter("fpu_reload") for _ in range(20)]
        assert len(set(returns_to_qemu[1:])) == 1
        # The control: this does have to fetch the vCPU.
        control.set_observation(guest.qmp, traps=[])
        guest.qmp.execute("stop")
        vcpus = source.snapshot().vcpus
    assert vcpus[0].counter("fpu_reload") > returns_to_qemu[-1]
    assert_reasons_sum_to_exits(vcpus)


@in_labs("amd")
def test_stock_kvm_says_what_is_missing(lab):
    load_kvm(lab, variant="stock")
    with start_guest(lab, guest_spec("misbehave", "halt")) as guest:
        supported = control.query(guest.qmp)["supported"]
        assert supported == {"counters": False, "traps": [], "timing": False, "cpuid-toggle": False}
        for change in ({"traps": ["cr3"]}, {"timing": True}):
            with pytest.raises(RefusedError, match="needs the kvmeter patches in KVM"):
                control.set_observation(guest.qmp, **change)
        control.set_observation(guest.qmp, traps=[], timing=False)
    with pytest.raises(KvmeterError, match="QEMU did not start: trapping needs the kvmeter"):
        count(lab, guest_spec("counts", traps=("cr3",)))


@in_labs("amd")
def test_a_flood_of_markers_is_bounded(lab):
    run = count(lab, guest_spec("misbehave", "markers=300", regions=True), seconds=PATIENCE)
    regions = run.regions
    # 300 names of which 64 fit, then 300 nested regions that find no room, and one end too many.
    assert (len(regions.complete), regions.open, regions.dropped) == (64, 0, 236 + 300 + 1)
    assert all(region.name.endswith("[31m\ufffd") for region in regions.complete)
    assert {region.marked.counter("exit_io") for region in regions.complete} == {0}


@in_labs("amd")
def test_the_packed_statistics_are_those_of_query_stats(lab):
    with start_guest(lab, guest_spec("counts", "stay", smp=2, timing=True)) as guest:
        wait_for(guest, "SUMMARY")
        guest.qmp.execute("stop")
        paths = {cpu["qom-path"]: cpu["cpu-index"] for cpu in guest.qmp.execute("query-cpus-fast")}
        stock = {
            paths[vcpu["qom-path"]]: {stat["name"]: stat["value"] for stat in vcpu["stats"]}
            for vcpu in guest.qmp.execute("query-stats", {"target": "vcpu"})
        }
        packed = {vcpu.index: vcpu.stats for vcpu in QmpSource(guest.qmp).snapshot().vcpus}
    # In JSON, true and 1 differ.
    assert json.dumps(packed, sort_keys=True) == json.dumps(stock, sort_keys=True)


def qemu_memory_mb(lab, field):
    status = lab.output("sh", "-c", "cat /proc/$(pidof qemu-system-x86_64)/status")
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024 / 1e6


@in_labs("amd")
@pytest.mark.parametrize(
    ("vcpus", "most_mb"), [(3, 20), pytest.param(64, 200, marks=pytest.mark.slow)]
)
def test_a_query_of_many_regions_is_small_and_loses_nothing(lab, vcpus, most_mb):
    spec = guest_spec("misbehave", "markers=64 halt", smp=vcpus, regions=True)
    with start_guest(lab, spec) as guest:
        wait_for(guest, "halting\n")
        before = qemu_memory_mb(lab, "VmRSS")
        regions = QmpSource(guest.qmp).regions().complete
        assert qemu_memory_mb(lab, "VmHWM") - before < most_mb
        with pytest.raises(RefusedError, match="'index' is unexpected"):
            guest.qmp.execute("x-query-kvmeter-regions", {"index": 0})
    assert [region.passes for region in regions] == [1] * 64
    for region in regions:
        assert [(v.index, v.exact) for v in region.vcpus] == [(i, i == 0) for i in range(vcpus)]
        assert {vcpu.counter("exit_io") for vcpu in region.vcpus} == {0}


@in_labs("amd")
def test_a_change_of_traps_before_a_region_does_not_make_it_partial(lab):
    with start_guest(lab, guest_spec("counts", "stay", regions=True), one_boot=False) as guest:
        wait_for(guest, "SUMMARY")
        control.set_observation(guest.qmp, traps=["cr3"])
        control.set_mask(guest.qmp, ["umip"])
        boot_again(guest)
        untrapped, trapped = QmpSource(guest.qmp).regions().complete
    assert [region.marked.coverage("cr3") for region in (untrapped, trapped)] == ["none", "full"]
