# SPDX-License-Identifier: GPL-2.0-or-later
"""--kernel-config, --host-kernel, --host-append and --gdb, as far as they go without a lab."""

import gzip
import lzma
import random
import socket

import pytest
from kvmeter.build.cache import write_changed
from kvmeter.build.kernel_config import Fragment, check_config, config_options, read_fragment
from kvmeter.build.ready_kernel import ReadyKernel
from kvmeter.build.sources import Source
from kvmeter.errors import BrokenKernelError, KvmeterError, LocatedError
from kvmeter.hosts.debugger import check_port
from support import assert_refused, kvmeter_as_typed

FRAGMENT = '# Mine\nCONFIG_HZ_100=n\n\n CONFIG_A=m \nCONFIG_B="a \\" #b"\nCONFIG_A=y\n'


def module(*fields):
    return b"\0".join([b"\x7fELF", b"vermagic=6.6.1-mine SMP", *fields, b""])


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setenv("KVMETER_CACHE", str(tmp_path / "cache"))
    setup = bytes(0x202) + b"HdrS" + bytes(8) + b"\x10\0"
    modules = {
        "kernel/kvm.ko.xz": lzma.compress(module(b"depends=irqbypass")),
        "kernel/kvm-amd.ko": module(b"depends=kvm,gone"),
        "updates/kvm-amd.ko.gz": gzip.compress(module(b"depends=kvm")),
        "kernel/irqbypass.ko": module(b"depends="),
        "kernel/sd_mod.ko": module(b"depends="),
    }
    write_changed(tmp_path / "root/lib/modules/6.6.1-mine", modules)
    files = {"bzImage": setup + b"6.6.1-mine (me@here) #1\0", "other": setup + b"6.6.2 #1\0"}
    write_changed(tmp_path, files | {"mine.config": b"CONFIG_A=y\n", "empty/file": b""})
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_fragment_replaces_our_lines(encoding, tmp_path):
    (tmp_path / "f").write_text(FRAGMENT, encoding, newline="\r\n")
    ours = set(config_options(("lab",), "6.12"))
    both = set(config_options(("lab",), "6.12", read_fragment(tmp_path / "f")))
    assert ours - both == {"CONFIG_HZ_100=y"}
    assert both - ours == {"# CONFIG_HZ_100 is not set", "CONFIG_A=y", 'CONFIG_B="a \\" #b"'}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("CONFIG_A=y\nPREEMPT=y\n", "line 2: expected a line such as"),
        ("CONFIG_A=yes\n", "line 1: expected"),
        ("CONFIG_KVM=y\n", "line 1: .* CONFIG_KVM must be m"),
        ("# nothing\n", "sets no option"),
    ],
)
def test_a_bad_fragment_is_refused(text, cause, tmp_path):
    (tmp_path / "f").write_text(text)
    with pytest.raises(LocatedError, match=cause):
        read_fragment(tmp_path / "f")


def test_a_damaged_fragment_is_refused_or_reads_back_the_same(tmp_path):
    chance, path, read = random.Random(18), tmp_path / "f", 0
    for _ in range(300):
        content = bytearray(FRAGMENT.encode())
        content[chance.randrange(len(content))] = chance.choice(b'\0\n\r\x0c\xff "#=\\ny')
        path.write_bytes(content)
        try:
            fragment = read_fragment(path)
        except LocatedError:
            continue
        path.write_text("\n".join(fragment.options))
        assert read_fragment(path) == fragment
        read += 1
    assert read > 20


def test_only_a_lost_option_that_matters_stops_a_build(tmp_path, caplog):
    (tmp_path / "Kconfig").write_text("config A\nmenuconfig B\nconfig KVM\n")
    source = Source(tmp_path, "6.6.0", "", own=True)

    def check(ours, theirs=(), config="\nCONFIG_B=y\n"):
        check_config(source, [*ours, *theirs], Fragment(tmp_path / "f", theirs), config)

    check(["CONFIG_RENAMED=y", "CONFIG_B=y"], ("# CONFIG_A is not set",))
    assert not caplog.text
    check(["CONFIG_A=y"])
    assert "did not take CONFIG_A=y" in caplog.text
    for option, cause in (
        ("CONFIG_TYPO=y", "has no option CONFIG_TYPO"),
        ("CONFIG_A=y", "did not take CONFIG_A=y"),
        ("# CONFIG_B is not set", "did not take # CONFIG_B"),
    ):
        with pytest.raises(LocatedError, match=cause):
            check([], (option,))
    with pytest.raises(BrokenKernelError, match="CONFIG_KVM=m"):
        check(["CONFIG_KVM=m"])


@pytest.mark.parametrize("place", ["root", "root/lib/modules", "root/lib/modules/6.6.1-mine"])
def test_installed_modules_are_unpacked_in_the_order_in_which_they_load(desk, place):
    kernel = ReadyKernel(desk / "bzImage", desk / place)
    files = kernel.lab_modules("kvm-amd.ko")
    assert [path.name for path in files] == ["sd_mod.ko", "irqbypass.ko", "kvm.ko", "kvm-amd.ko"]
    assert files[-1].read_bytes() == module(b"depends=kvm")
    assert (kernel.release, kernel.variant, kernel.vmlinux) == ("6.6.1-mine", "stock", None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--host-kernel bzImage", "go together"),
        ("--host-kernel mine.config --host-modules root", "is not a bzImage"),
        ("--host-kernel bzImage --host-modules gone", "no such directory"),
        ("--host-kernel bzImage --host-modules empty", "CONFIG_KVM=m"),
        ("--host-kernel other --host-modules root", "is for Linux 6.6.1-mine, but other is 6.6.2"),
        ("--host-kernel bzImage --host-modules root", "has no kvm-intel.ko"),
        ("--host-kernel bzImage --host-modules root --kvm patched", "has the stock KVM"),
        ("--debian-kernel 6.1 --kernel-config mine.config", "give only one"),
        ("--kernel-config gone", "cannot read gone"),
        ("--host native --kernel-config mine.config", "--kernel-config is for a lab"),
        ("--host native --host-append quiet", "--host-append is for a lab"),
        ("--host-append a --host-append b", "more than once"),
        (f"--host-append {'x' * 2000}", "up to 1,500"),
        ("--host intel --gdb 1234", "choose --host amd"),
    ],
    ids=lambda text: text[:70],
)
def test_bad_options_are_refused_before_anything_is_built(desk, options, cause):
    assert_refused(kvmeter_as_typed("lab", "exec", *options.split(), "true", cwd=desk), cause)


def test_a_shell_needs_a_terminal():
    assert_refused(kvmeter_as_typed("lab", "shell", input=""), "needs a terminal")


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(KvmeterError, match="use"):
        check_port(taken.getsockname()[1])
