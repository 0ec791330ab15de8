# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter build --clean."""

import json
import os

import pytest
from kvmeter.build.cache import content_key, locked, product, read_tree, write_changed
from support import assert_refused, kvmeter_as_typed

MEBIBYTE = os.urandom(2**20)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVMETER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def made(name, key, files):
    return product(name, key, lambda out: write_changed(out, files))


def freed_bytes():
    result = kvmeter_as_typed("build", "--clean", "--format", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["freed_bytes"]


def test_it_frees_products_and_work_trees_and_counts_a_linked_file_once(cache):
    source = made("linux", "6.12", {"tree/big": MEBIBYTE, "key": b"k"})
    made("lab-agent", content_key("agent"), {"tree/agent": MEBIBYTE})
    with locked(f"kernel-work-{content_key('lab')}") as work:
        (work / "big").hardlink_to(source / "tree/big")
    (source / "tree").chmod(0o555)
    assert 2 * 2**20 <= freed_bytes() < 2.5 * 2**20
    assert list(cache.iterdir()) == []
    assert kvmeter_as_typed("build", "--clean").stdout == f"Freed 0.0 MiB in {cache}\n"


def test_it_leaves_all_that_is_not_ours(cache):
    theirs = {
        "notes.txt": b"1",
        "thesis/chapter": b"2",
        ".thesis.lock": b"",
        "backup-0123456789abcdef/data": b"3",
        "qemu-10.0/tree/edited.c": b"4",
        "linux-6.12/Makefile": b"5",
    }
    write_changed(cache, theirs)
    made("linux", "6.12", {"tree/Makefile": b"ours"})
    (made("kvm", content_key("kvm"), {"kvm.ko": b"ours"}) / "link").symlink_to(cache / "thesis")
    assert freed_bytes() > 0
    assert read_tree(cache) == theirs


def test_it_removes_nothing_while_a_build_runs(cache):
    finished = made("bare-guests", content_key("guests"), {"counts.flat": b"ours"})
    with locked(f"qemu-work-{content_key('qemu')}") as work:
        assert_refused(kvmeter_as_typed("build", "--clean"), work, "a build is using")
    assert (finished / "counts.flat").exists()


def test_it_makes_no_cache(cache):
    assert freed_bytes() == 0
    assert not cache.exists()
