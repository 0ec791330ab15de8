# SPDX-License-Identifier: GPL-2.0-or-later
"""Following a user's Linux tree through edits, on a toy tree."""

import fcntl
import os
import random
import shutil
import tarfile
from unittest.mock import MagicMock

import pytest
from kvmeter.build import snapshots
from kvmeter.build.cache import KEPT, cache_root, product, read_tree, write_changed
from kvmeter.build.cleaning import clean_cache
from kvmeter.build.kernel_tree import follow
from kvmeter.build.sources import LINUX, pristine_source, series_of_tree
from kvmeter.build.stack import Stack
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError
from kvmeter.experiments.define.definition import load_experiment
from kvmeter.experiments.run.placement import plan_hosts
from kvmeter.hosts.choose import HostChoice
from kvmeter.hosts.keeper import HostKeeper
from support import assert_refused, kvmeter_as_typed


def makefile(major, minor):
    return b"VERSION = %d\nPATCHLEVEL = %d\nSUBLEVEL = 0\n" % (major, minor)


TOY = {"Makefile": makefile(6, 6), "Kconfig": b"", "virt/kvm/a.c": b"a", "virt/kvm/b.c": b"b"}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("KVMETER_CACHE", str(tmp_path / "cache"))
    write_changed(tmp_path / "linux", TOY)
    return tmp_path / "linux"


@pytest.fixture
def step(tmp_path):
    (tmp_path / "work").mkdir()
    return Step("Building", tmp_path / "work")


def source_of(tree):
    return pristine_source(LINUX, "6.6", tree)


def contents(tree):
    """Each file's bytes and mode, and each link's target."""
    return {
        path.relative_to(tree): path.readlink()
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode)
        for path in tree.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def test_an_edit_reaches_only_its_own_file_and_no_earlier_snapshot(tree, step):
    first = source_of(tree)
    settings = follow(step, first, ("lab",))
    built = step.directory / "tree/virt/kvm"
    for name in ("a.c", "b.c"):
        os.utime(built / name, (1, 1))
    (tree / "virt/kvm/a.c").write_bytes(b"edited")
    (tree / "virt/kvm/b.c").touch()
    # As when it comes out of an archive.
    os.utime(tree / "virt/kvm/a.c", (1, 1))
    second = source_of(tree)
    assert follow(step, second, ("lab",)) == settings
    assert [(built / name).stat().st_mtime > 1 for name in ("a.c", "b.c")] == [True, False]
    assert read_tree(first.tree) == TOY
    assert (first.tree / "Makefile").samefile(second.tree / "Makefile")
    (tree / "Kconfig").write_bytes(b"config NEW")
    assert follow(step, source_of(tree), ("lab",)) != settings


def test_going_back_to_an_earlier_state_makes_its_files_new_for_make(tree, step):
    first = source_of(tree)
    (tree / "virt/kvm/a.c").write_bytes(b"edited")
    follow(step, source_of(tree), ("lab",))
    os.utime(first.tree / "virt/kvm/a.c", (1, 1))
    (tree / "virt/kvm/a.c").write_bytes(b"a")
    assert source_of(tree) == first
    follow(step, first, ("lab",))
    assert (step.directory / "tree/virt/kvm/a.c").stat().st_mtime > 1


def test_any_series_of_edits_is_followed_in_a_bounded_cache(tree, step):
    chance = random.Random(18)
    for number in range(25):
        path = tree / chance.choice(["x", "y", "odd \udcff\nname"])
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        match chance.randrange(5):
            case 0:
                path.symlink_to(chance.choice(["virt", "nowhere"]))
            case 1:
                write_changed(path, {"kvm/a.c": b"%d" % number})
            case 2 | 3 as kind:
                path.write_text("same")
                path.chmod(0o755 if kind == 2 else 0o644)
        before = contents(tree)
        source = source_of(tree)
        follow(step, source, ("lab",))
        assert contents(source.tree) == contents(step.directory / "tree") == before
        assert contents(tree) == before
    assert len(list(cache_root().glob("*/tree"))) == KEPT
    # With the index of the tree, and a lock for each.
    assert len(list(cache_root().iterdir())) == 2 * (KEPT + 1)
    clean_cache()
    assert list(cache_root().iterdir()) == []


def test_an_interrupted_update_is_not_trusted(tree, step, monkeypatch):
    first = source_of(tree)
    follow(step, first, ("lab",))
    write_changed(tree, {"virt/kvm/a.c": b"edited", "new.c": b""})
    second = source_of(tree)

    def interrupted(*arguments):
        snapshots.update(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("kvmeter.build.kernel_tree.update", interrupted)
        with pytest.raises(KeyboardInterrupt):
            follow(step, second, ("lab",))
    follow(step, first, ("lab",))
    assert read_tree(step.directory / "tree") == TOY


def test_a_file_that_changes_while_it_is_copied_spoils_nothing(tree, monkeypatch):
    update = snapshots.update

    def raced(*arguments):
        (tree / "virt/kvm/a.c").write_bytes(b"too late")
        update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "update", raced)
        with pytest.raises(KvmeterError, match=r"a\.c changed while"):
            source_of(tree)
    (tree / "virt/kvm/a.c").write_bytes(b"a")
    assert read_tree(source_of(tree).tree) == TOY


def test_an_edit_behind_a_link_is_noticed(tree, tmp_path):
    (tree / "linked.c").symlink_to(tmp_path / "outside.c")
    (tmp_path / "outside.c").write_text("1")
    first = source_of(tree)
    (tmp_path / "outside.c").write_text("2")
    assert source_of(tree).key != first.key


def test_git_and_the_products_of_a_build_are_left_out(tree, monkeypatch):
    monkeypatch.setenv("KVMETER_CACHE", str(tree / "cache"))
    first = source_of(tree)
    litter = (".git/HEAD", "virt/kvm/a.o", "virt/kvm/.a.o.cmd", "out/.config", "out/source")
    write_changed(tree, dict.fromkeys(litter, b""))
    os.mkfifo(tree / "pipe")
    assert source_of(tree) == first


def test_what_another_process_uses_is_not_evicted(tree):
    def made(number):
        return product("toy", f"{number:016x}", lambda out: None, transient=True)

    used, unused = made(0), made(1)
    descriptor = os.open(used, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    for number in range(2, 3 * KEPT):
        made(number)
    os.close(descriptor)
    assert (used.exists(), unused.exists()) == (True, False)


def test_a_tarball_tells_its_version(tree, tmp_path):
    with tarfile.open(tmp_path / "linux.tar.gz", "w:gz") as tarball:
        tarball.add(tree, "linux-6.6")
    assert series_of_tree(LINUX, tmp_path / "linux.tar.gz") == "6.6"
    assert read_tree(source_of(tmp_path / "linux.tar.gz").tree) == TOY


@pytest.mark.parametrize(
    ("version", "options", "cause"),
    [
        ((5, 15), [], "5.15.0; a lab needs 6.1 or later"),
        ((6, 6), ["--linux=6.12"], "not 6.12: drop --linux"),
        ((6, 6), ["--kvm=patched"], "the patches are for Linux 6.12 and 7.3, not 6.6"),
        ((6, 6), ["--trap=cr3"], "needs the patched KVM, but the patches are for"),
    ],
)
def test_what_a_tree_cannot_do_is_refused_before_it_is_built(tree, version, options, cause):
    write_changed(tree, {"Makefile": makefile(*version)})
    guest = tree / "guest.flat"
    guest.write_bytes(bytes.fromhex("02b0ad1b00000000fe4f52e4") + bytes(64))
    result = kvmeter_as_typed("count", guest, "--host=amd", "--linux-source", tree, *options)
    assert_refused(result, cause)


def test_a_lab_brings_the_patches_only_if_they_are_wanted_and_apply(tree):
    ours, theirs = HostChoice(Stack(), "amd"), HostChoice(Stack("6.6", linux_source=tree), "amd")
    assert ours.carries_patches
    assert ours.with_kvm("stock").carries_patches
    assert not theirs.carries_patches


def test_an_experiment_is_timed_but_not_counted_without_the_patches(tree):
    experiment, choice = (
        load_experiment("pti"),
        HostChoice(Stack("6.6", linux_source=tree), "intel"),
    )
    plan = plan_hosts(experiment, choice, keeper=None)
    assert (plan.counting, len(plan.timing)) == ([], len(experiment.design.configurations))
    assert {each.reason for each in plan.skipped} == {
        "timed, but not counted: the patches are for Linux 6.12 and 7.3, not 6.6"
    }


def test_a_lab_that_was_booted_without_the_patches_is_not_asked_for_them(monkeypatch):
    bring_up = MagicMock()
    monkeypatch.setattr("kvmeter.hosts.keeper.bring_up", bring_up)
    choice = HostChoice(host="amd").with_debian_kernel("6.12")
    with HostKeeper() as keeper:
        for variant in ("stock", "stock", "patched", "stock", "patched"):
            keeper.at(choice.with_kvm(variant))
    assert [call.args[0].kvm.variant for call in bring_up.call_args_list] == ["stock", "patched"]
