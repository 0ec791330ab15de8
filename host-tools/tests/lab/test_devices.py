# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks and network cards in a lab."""

import re
import signal
import subprocess

import pytest
from disks import boot_disk, boots_of, qemu_img
from kvmeter.counters.counting import count
from kvmeter.errors import KvmeterError
from kvmeter.vm.devices import DISK_BUSES, NIC_MODELS, Disk
from kvmeter.vm.spec import GuestSpec
from support import (
    PATIENCE,
    command_line,
    guest_spec,
    in_labs,
    slow,
    wait_until,
)

READS = 200


@in_labs("amd", slow("intel"))
def test_a_disk_boots_and_is_written_only_when_asked(lab, tmp_path):
    path = boot_disk(tmp_path / "a, disk")
    for keep, boots in ((False, 0), (True, 1)):
        spec = GuestSpec(path, disks=(Disk(path, keeps_writes=keep),))
        run = count(lab, spec, seconds=PATIENCE)
        assert (run.exit_code, boots_of(path)) == (1, boots)
        assert "Booting from Hard Disk" in run.console


@pytest.mark.slow
@in_labs("amd", "intel")
def test_debians_kernel_drives_every_device(lab, tmp_path):
    (tmp_path / "files").mkdir()
    disks = tuple(Disk(tmp_path / bus, bus) for bus in DISK_BUSES)
    for disk in disks:
        (tmp_path / "files/bus").write_text(disk.bus)
        argv = ["/sbin/mke2fs", "-q", "-t", "ext4", "-d", tmp_path / "files", disk.path, "2M"]
        subprocess.run(argv, check=True)
    # Each card asks once for the address of eth0, which eth0 answers. A hub repeats both to all.
    script = f"""
        mkdir /m; for d in /dev/[sv]d? /dev/nvme?n1; do
            mount -t ext4 -r $d /m; bus=$(cat /m/bus); umount /m;
            kvmeter-region $bus dd if=$d of=/dev/null bs=4k count={READS} iflag=direct 2>/dev/null;
        done;
        cd /sys/class/net; ip address add 10.0.0.1/24 dev eth0;
        for n in eth?; do ip link set $n up; done;
        for n in eth?; do until grep -q up $n/operstate; do sleep 0.1; done; done;
        for n in eth[1-9]; do arping -D -f -w 60 -I $n 10.0.0.1; done;
        for n in eth?; do echo driver $(basename $(readlink $n/device/driver)); done
    """
    append = f'quiet -- "{" ".join(script.split())}"'
    spec = guest_spec("debian", append, regions=True, disks=disks, nics=tuple(NIC_MODELS))
    run = count(lab, spec, seconds=3 * PATIENCE)
    drivers = re.findall(r"^driver (\w+)", run.console, re.M)
    assert sorted(drivers) == ["8139cp", "e1000", "e1000e", "virtio_net"], run.console
    assert run.console.lower().count("reply from 10.0.0.1") == len(NIC_MODELS) - 1, run.console
    regions = {region.name: region.marked.counters for region in run.regions.complete}
    assert regions.keys() == set(DISK_BUSES), run.console
    # A virtio request needs no port. An IDE command takes one for each of its six registers.
    assert regions["virtio"]["exit_io"] < READS / 10
    assert regions["ide"]["exit_io"] > 6 * READS


def on_ide(host, path, script):
    return ("@linux", "--host", host, "--disk", path, "--append", f"quiet -- {script}")


@pytest.mark.slow
@pytest.mark.parametrize("host", ["amd", "intel"])
def test_a_launched_guest_that_is_stopped_keeps_its_writes(host, short_path):
    disk, serial = boot_disk(short_path / "disk"), short_path / "serial"
    script = "echo kept | dd of=/dev/sda conv=fsync && echo $((6*7)) written; sleep 1d"
    options = ("--write-disk", "--qmp", short_path / "qmp", "--serial", serial)
    with subprocess.Popen(command_line("launch", *on_ide(host, disk, script), *options)) as process:
        try:
            wait_until(lambda: serial.exists() and "42 written" in serial.read_text(), "the write")
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, disk.read_bytes()[:5], disk.stat().st_size) == (0, b"kept\n", 2**20)


@pytest.mark.slow
@in_labs("amd", "intel")
def test_a_lab_that_runs_out_of_room_says_so_and_changes_no_file(lab, tmp_path):
    path = tmp_path / "disk.qcow2"
    qemu_img("create", "-f", "qcow2", path, "1G")
    before = path.read_bytes()
    disk = Disk(path, "ide", keeps_writes=True)
    spec = guest_spec("linux", "quiet -- dd if=/dev/zero of=/dev/sda bs=1M", disks=(disk,))
    lab.output("mount", "-t", "tmpfs", "-o", "size=24m", "small", "/tmp")
    try:
        with pytest.raises(KvmeterError, match="no room for what the guest writes"):
            count(lab, spec, seconds=PATIENCE)
    finally:
        lab.output("umount", "-l", "/tmp")
    assert path.read_bytes() == before
