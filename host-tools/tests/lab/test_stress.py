# SPDX-License-Identifier: GPL-2.0-or-later
"""Flip every switch under a busy guest. `make stress` runs the long form, on a debug kernel."""

import random
from dataclasses import replace

from any_vmm import read_counters, write_switches
from checks import assert_reasons_sum_to_exits
from kvmeter.counters import names
from kvmeter.counters.sources.qmp import QmpSource
from kvmeter.hosts.base import Deadline
from kvmeter.vm import control
from kvmeter.vm.guest import Ending, start_guest
from support import (
    ALL_TRAPS,
    guest_spec,
    hmp,
    in_labs,
    load_kvm,
    plug_vcpu,
    slow,
    wait_for,
    wait_until,
)

# Each vCPU checks its memory. One also runs a guest, and the other floods the marker.
BUSY = """\
insmod irqbypass.ko && insmod kvm.ko && insmod kvm-$1.ko || exit
repeat() {
    name=$1
    shift
    while "$@"; do echo "healthy $name"; done
    guest-exit 1
}
repeat first kvmeter-region -c 0 first workload check-memory 2 &
repeat second kvmeter-region -c 1 second workload check-memory 2 &
repeat nested taskset 2 nested-guest 20000 &
repeat flood taskset 1 workload markers 300 &
wait
"""
# Samples come and go on every vCPU. The task's pointer is some word of the per-CPU data.
SAMPLING = """\
sample() {
    exec 3<>$1/kvmeter_samples
    echo period=$2 task=$((RANDOM * 8)) name=$RANDOM >&3 || return
    sleep 1
    dd bs=256k count=1 of=${1##*/}.new <&3 && [ -s ${1##*/}.new ] && mv ${1##*/}.new ${1##*/}
    sleep 1
}
while :; do
    for period in 1 16 512; do
        for vcpu in /sys/kernel/debug/kvm/*/vcpu*; do sample $vcpu $period 2>/dev/null & done
        wait
    done
    sleep 1
done
"""
SAMPLE_BYTES = 1024
SNAPSHOT_BYTES = 1 << 20
MAX_REGIONS = 8


def busy_initrd(stack, path):
    root = stack.linux_root()
    root.add_text("busy", BUSY)
    for module in (*stack.kernel.kvm_dependencies, *stack.kernel.stock_modules.glob("*.ko")):
        root.add(module.name, module)
    path.write_bytes(root.to_bytes())
    return path


class Stress:
    def __init__(self, lab, guest, seed):
        self.lab, self.guest, self.qmp = lab, guest, guest.qmp
        self.random = random.Random(seed)
        self.source = QmpSource(guest.qmp)
        self.last = self.source.snapshot()

    def assert_healthy(self):
        """Each part of the guest must get through a whole round from now on."""
        assert self.guest.wait(None, Deadline(0)) is Ending.TIMEOUT, self.guest.console.text[-2000:]
        self.guest.console.skip()
        for name in ("first", "second", "nested", "flood"):
            wait_for(self.guest, f"healthy {name}")

    def flip(self):
        traps = [event for event in ALL_TRAPS if self.random.random() < 0.5]
        budget = self.random.choice([None, None, 1, 100]) if traps else None
        timing = self.random.random() < 0.5
        vcpus = self.random.choice([None, None, [0], [1]])
        # Starting a program in the lab is slow, so most flips go through QMP.
        if self.random.random() < 0.85:
            control.set_observation(
                self.qmp, traps=traps, budget=budget, timing=timing, vcpus=vcpus
            )
        else:
            text = f"traps={','.join(traps)} budget={budget or 0} timing={int(timing)}"
            assert write_switches(self.lab, text, vcpus[0] if vcpus else "*") == ""

    def stop_and_check(self):
        self.qmp.execute("stop")
        now = self.source.snapshot()
        assert read_counters(self.lab, 1).exit_reasons == now.vcpus[1].exit_reasons
        self.flip()
        self.qmp.execute("cont")
        assert_reasons_sum_to_exits(now.vcpus)
        for vcpu in now.vcpus:
            assert sum(map(vcpu.counter, names.L2_CLASSES)) == vcpu.counter("l2_exits")
            assert vcpu.counter("l2_exits_reflected") <= vcpu.counter("l2_exits")
        # This raises if any counter has gone down. They run on across a new mask, too.
        now.since(replace(self.last, epoch=now.epoch))
        self.last = now

    def plug_and_unplug(self):
        plug_vcpu(self.guest)
        self.flip()
        self.assert_healthy()
        self.qmp.execute("device_del", {"id": "plugged"})

        def is_gone():
            self.flip()
            return len(self.qmp.execute("query-cpus-fast")) == 2

        wait_until(is_gone, "the guest to give up the vCPU")

    def save_and_restore(self):
        assert hmp(self.guest, "savevm saved") == ""
        self.flip()
        assert hmp(self.guest, "loadvm saved") == ""

    def reset_with(self, mask):
        control.set_mask(self.qmp, mask)
        control.reset(self.qmp)
        wait_for(self.guest, f"pti=1 pcid={int('pcid' not in mask)}")

    def add_snapshot_disk(self):
        def create(job, options):
            self.qmp.execute("blockdev-create", {"job-id": job, "options": options})
            wait_until(lambda: self.qmp.execute("query-jobs")[0]["status"] == "concluded", job)
            self.qmp.execute("job-dismiss", {"id": job})

        file = {"driver": "file", "filename": "snapshots"}
        create("file", file | {"size": 0})
        self.qmp.execute("blockdev-add", file | {"node-name": "file"})
        create("format", {"driver": "qcow2", "file": "file", "size": SNAPSHOT_BYTES})
        self.qmp.execute("blockdev-add", {"driver": "qcow2", "node-name": "disk", "file": "file"})


@in_labs(slow("intel-smp"), "amd")
def test_switches_under_a_busy_guest(lab, stack, tmp_path, pytestconfig):
    flips = pytestconfig.getoption("flips")
    load_kvm(lab, "timing=1", "traps=invpcid")
    append = f"quiet pti=on -- sh busy {lab.info.kind}"
    spec = guest_spec("linux", append, smp=2, max_cpus=3, memory_mib=96)
    marker = ("-device", f"x-kvmeter-marker,max-regions={MAX_REGIONS}")
    spec = replace(spec, initrd=busy_initrd(stack, tmp_path / "initrd"), qemu_options=marker)
    with (
        lab.workspace() as directory,
        # It outlives the guest, so that files are open when the VM is destroyed.
        lab.start(["sh", "-c", SAMPLING], directory),
        start_guest(lab, spec, one_boot=False) as guest,
    ):
        stress = Stress(lab, guest, seed=pytestconfig.getoption("seed"))
        stress.add_snapshot_disk()
        upsets = [
            stress.plug_and_unplug,
            stress.save_and_restore,
            # The vCPU that was unplugged comes back to another mask.
            lambda: stress.reset_with(["pcid", "invpcid"]),
            stress.plug_and_unplug,
        ]
        stress.assert_healthy()
        for upset in upsets:
            for flip in range(flips // len(upsets)):
                stress.stop_and_check() if flip % 25 == 24 else stress.flip()
            upset()
            stress.assert_healthy()
        stress.stop_and_check()
        regions = stress.source.regions()
        sampled = [len(lab.run(["cat", vcpu], directory).stdout) for vcpu in ("vcpu0", "vcpu1")]

    assert not [line for line in guest.console.text.splitlines() if "BUG" in line or "Oops" in line]
    assert 0 < len(regions.complete) <= MAX_REGIONS
    assert regions.dropped > 0
    assert all(size > 0 and size % SAMPLE_BYTES == 0 for size in sampled), sampled
    for name in ("cr3_writes", "invpcid_address", "exit_nested_entry", "exit_cr3_write_ns"):
        assert stress.last.vcpus[1].counter(name) > 0, name
    # Only the second vCPU nests.
    assert [vcpu.counter("l2_exits_reflected") > 0 for vcpu in stress.last.vcpus] == [False, True]
