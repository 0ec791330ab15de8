# SPDX-License-Identifier: GPL-2.0-or-later
"""Disks on this machine as the host. QEMU emulates the processor, so no KVM is needed."""

import subprocess

import pytest
from disks import boot_disk, boots_of, qemu_img
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline
from kvmeter.hosts.native import NativeHost
from kvmeter.output.files import held_for_writing
from kvmeter.vm.devices import DISK_BUSES, Disk
from kvmeter.vm.guest import start_guest
from kvmeter.vm.spec import GuestSpec
from support import PATIENCE


class EmulatedSpec(GuestSpec):
    def _accelerator(self):
        return "tcg"


def spec_of(disk):
    return EmulatedSpec(disk.path, cpu="max", memory_mib=16, disks=(disk,))


def boot(stack, disk):
    with start_guest(NativeHost(stack), spec_of(disk)) as guest:
        guest.wait(None, Deadline(PATIENCE))
        return guest.finish()


@pytest.mark.parametrize("bus", DISK_BUSES)
def test_a_disk_is_written_only_when_asked(bus, stack, tmp_path):
    path = boot_disk(tmp_path / "disk")
    before = path.read_bytes(), path.stat().st_mtime_ns
    assert boot(stack, Disk(path, bus)) == 1
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert boot(stack, Disk(path, bus, keeps_writes=True)) == boots_of(path) == 1


def test_qcow2(stack, tmp_path):
    path = tmp_path / "disk.qcow2"
    qemu_img("convert", "-c", "-f", "raw", "-O", "qcow2", boot_disk(tmp_path / "raw"), path)
    assert [boot(stack, Disk(path, keeps_writes=keep)) for keep in (False, True, False)] == [
        1,
        1,
        2,
    ]
    for option in (f"backing_file={tmp_path}/raw,backing_fmt=raw", f"data_file={tmp_path}/data"):
        qemu_img("create", "-f", "qcow2", "-o", option, path, "1M")
        with pytest.raises(KvmeterError, match="in another file"):
            boot(stack, Disk(path))


def test_a_name_is_never_an_option_or_a_protocol(stack, tmp_path):
    """The names reach QEMU in the command that --dry-run prints."""
    path = boot_disk(tmp_path / "null-co:a b,snapshot=off")
    argv = [stack.qemu_program, *spec_of(Disk(path)).options(disk0=path.name)]
    result = subprocess.run(argv, cwd=tmp_path, input=b"", capture_output=True, timeout=PATIENCE)
    # QEMU's status is twice the guest's code, plus one.
    assert (result.returncode, boots_of(path)) == (3, 0), result.stderr


def test_a_lab_and_a_running_vm_do_not_write_the_same_disk(stack, tmp_path):
    disk = Disk(boot_disk(tmp_path / "disk"), keeps_writes=True)
    with held_for_writing(disk.path), pytest.raises(KvmeterError, match="lock"):
        boot(stack, disk)
    with (
        start_guest(NativeHost(stack), spec_of(disk), paused=True),
        pytest.raises(KvmeterError, match="in use"),
        held_for_writing(disk.path),
    ):
        pass
