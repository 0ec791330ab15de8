# SPDX-License-Identifier: GPL-2.0-or-later
"""--disk, --nic and --qemu-arg, as far as they go without QEMU."""

import json
import os
import re
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kvmeter.errors import KvmeterError
from kvmeter.vm.devices import Disk
from support import assert_refused, kvmeter

QCOW2 = b"QFI\xfb" + struct.pack(">I", 3)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.img", b"", "is empty"),
        ("a.img", QCOW2, "make its name end in .qcow2"),
        ("a.qcow2", b"raw", "not in the qcow2 format"),
        ("a.QCOW2", QCOW2 + struct.pack(">Q", 512), "in another file"),
        ("a.qcow2", QCOW2.ljust(79, b"\0") + b"\4", "in another file"),
        ("a.vmdk", b"KDMV", "qemu-img convert"),
        ("a.img.xz", b"\xfd7zXZ", "unpack it"),
    ],
)
def test_a_disk_that_is_not_what_its_name_says_is_refused(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert_refused(kvmeter("count", "--dry-run", "--disk", name, cwd=tmp_path), name, cause)


@given(st.binary(max_size=100), st.sampled_from(["img", "qcow2"]))
def test_any_header_is_taken_or_refused(tmp_path_factory, header, suffix):
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    path.write_bytes(QCOW2[:4] + header)
    try:
        Disk(path).check()
    except KvmeterError:
        return
    assert suffix == "qcow2"
    assert not any(header[4:12])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "nothing to boot"),
        ("--disk none", "cannot read the disk none"),
        ("--disk pipe", "not a regular file"),
        ("disk --write-disk", "--write-disk needs --disk"),
        ("disk --disk-bus ide", "--disk-bus needs --disk"),
        ("--disk disk --disk-bus ide --disk-bus nvme", "--disk-bus once for all, or once for each"),
        ("--disk disk --append quiet", "are for a kernel"),
        ("--dry-run --disk-bus ide" + " --disk disk" * 5, "room for 4 disks"),
        ("--disk large --dry-run --host intel", "take 1,048,576 MiB, and the Intel lab"),
        ("--disk large --dry-run --host intel", "room for 640"),
        ("--disk large --dry-run --host amd", "room for 2,048"),
    ],
)
def test_bad_options(arguments, cause, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, size in (("disk", 512), ("large", 1 << 40)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    assert_refused(kvmeter("count", *arguments.split(), cwd=tmp_path), cause)


def test_the_console_never_goes_to_a_disk(short_path):
    (short_path / "disk").write_text("data")
    result = kvmeter("launch", "--disk", "disk", "--serial", "disk", "--qmp", "q", cwd=short_path)
    assert_refused(result, "would overwrite")
    assert (short_path / "disk").read_text() == "data"


def test_each_device_may_have_a_model_of_its_own(tmp_path):
    (tmp_path / "disk").write_text("data")
    disks = "--disk disk --disk-bus nvme " * 4 + "--disk disk --disk-bus ide "
    options = f"{disks} --nic-model rtl8139 --nic-model virtio --host amd --dry-run"
    line = kvmeter("count", *options.split(), cwd=tmp_path).stdout
    devices = re.findall(r"-device (\S+),(?:drive|netdev)=", line)
    assert devices[3:] == [
        "nvme,serial=disk3",
        "ide-hd,bus=ide.0,unit=0",
        "rtl8139",
        "virtio-net-pci",
    ]


def test_cards_reach_only_a_hub_and_the_users_words_come_last(tmp_path):
    (tmp_path / "disk").write_text("data")
    options = "--disk disk --nic --nic --nic-model e1000 --host amd --dry-run --format json"
    words = ("--qemu-arg=-name", "--qemu-arg", "a b")
    argv = json.loads(kvmeter("count", *options.split(), *words, cwd=tmp_path).stdout)["command"]
    backends = [argv[index + 1] for index, word in enumerate(argv) if word.startswith("-net")]
    assert backends == ["hubport,id=nic0,hubid=0", "hubport,id=nic1,hubid=0"]
    assert sum(word.startswith("e1000,") for word in argv) == 2
    assert argv[-2:] == ["-name", "a b"]
