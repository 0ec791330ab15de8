# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache, the sources and the patch workflow, on a toy project."""

import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kvmeter.build import patch_workflow
from kvmeter.build.cache import product, read_tree, write_changed
from kvmeter.build.debian import likely_security_mirrors
from kvmeter.build.kernel_config import config_options
from kvmeter.build.layout import moved_fields
from kvmeter.build.overlay import lay_over
from kvmeter.build.patch_queue import PatchQueue, git
from kvmeter.build.sources import QEMU, pristine_source
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError
from support import assert_refused, kvmeter_as_typed

LINES = b"".join(b"line %d\n" % number for number in range(20))
UPSTREAM = {"VERSION": b"10.0.3\n", "accel/kvm/kvm.c": LINES}
HOOKED = LINES.replace(b"line 9\n", b"line 9\nhook\n")
IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "kvmeter"), ("EMAIL", "kvmeter@example.org"))
}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVMETER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def source(tmp_path):
    write_changed(tmp_path / "upstream", UPSTREAM)
    return pristine_source(QEMU, "10.0", tmp_path / "upstream")


def commit(tree, subject, files):
    write_changed(tree, files)
    git(tree, "add", "--all")
    git(tree, "commit", "-m", subject, "-m", "The reason, für alle.", **IDENTITY)


@pytest.fixture
def queue(tmp_path, source):
    """A queue of two patches, made as a developer makes it, in tmp_path/work."""
    write_changed(tmp_path / "queue", {"10.0/series": b""})
    empty = PatchQueue(tmp_path / "queue", "10.0")
    patch_workflow.open_work_tree(empty, source, tmp_path / "work")
    long_subject = "kvm: Add a hook, under a subject so long that the mail's header is folded"
    commit(tmp_path / "work", long_subject, {"accel/kvm/kvm.c": HOOKED, "new.c": b"new\n"})
    commit(tmp_path / "work", "docs: Add a page", {"docs/page.rst": b"page\n"})
    patch_workflow.refresh(empty, tmp_path / "work")
    return PatchQueue(tmp_path / "queue", "10.0")


def test_new_files_are_kept_as_source_and_hooks_as_patches(queue, source):
    assert read_tree(queue.files_directory) == {"new.c": b"new\n", "docs/page.rst": b"page\n"}
    assert b"new.c" not in queue.patches[0].mail
    assert queue.patched_files(source.tree)["accel/kvm/kvm.c"] == HOOKED
    assert read_tree(source.tree) == UPSTREAM


def test_an_unchanged_refresh_gives_no_diff(queue, source, tmp_path):
    before = read_tree(queue.root)
    patch_workflow.open_work_tree(queue, source, tmp_path / "again")
    patch_workflow.refresh(queue, tmp_path / "again")
    assert read_tree(queue.root) == before


def test_a_dropped_commit_takes_its_files_along(queue, tmp_path):
    git(tmp_path / "work", "reset", "--hard", "HEAD~")
    patch_workflow.refresh(queue, tmp_path / "work")
    assert PatchQueue(queue.root, "10.0").unlisted() == []
    assert list(read_tree(queue.files_directory)) == ["new.c"]


def test_versions_share_a_file_in_different_places(queue, source, tmp_path):
    ported = read_tree(queue.directory)
    ported["series"] = ported["series"].replace(b"new.c", b"new.c -> moved/new.c")
    write_changed(queue.root / "11.1", ported)
    port, work = PatchQueue(queue.root, "11.1"), tmp_path / "port"
    patch_workflow.open_work_tree(port, source, work)
    git(work, "reset", "--hard", "HEAD~")
    write_changed(work, {"moved/new.c": b"edited\n", "moved/compat.h": b"for 11.1\n"})
    git(work, "add", "--all")
    git(work, "commit", "--amend", "--no-edit", **IDENTITY)
    patch_workflow.refresh(port, work)

    # The page stays, since the other version still has it.
    assert read_tree(queue.files_directory) == {"new.c": b"edited\n", "docs/page.rst": b"page\n"}
    port = PatchQueue(queue.root, "11.1")
    assert port.unlisted() == []
    assert port.patched_files(source.tree) == {
        "accel/kvm/kvm.c": HOOKED,
        "moved/new.c": b"edited\n",
        "moved/compat.h": b"for 11.1\n",
    }


def test_a_version_amends_the_kernels_options():
    old, new = (set(config_options(("lab",), series)) for series in ("6.12", "7.3"))
    assert old - new == {"CONFIG_PROC_SYSCTL=y"}
    assert "CONFIG_SYSCTL=y" in new - old


def test_edits_are_never_lost(queue, source, tmp_path):
    work, before = tmp_path / "work", read_tree(queue.root)
    with pytest.raises(KvmeterError, match="may hold edits"):
        patch_workflow.open_work_tree(queue, source, work)
    (work / "new.c").write_text("edited\n")
    with pytest.raises(KvmeterError, match="uncommitted changes"):
        patch_workflow.refresh(queue, work)
    commit(work, "Edit it later", {})
    with pytest.raises(KvmeterError, match=r"new\.c, which an earlier commit adds"):
        patch_workflow.refresh(queue, work)
    assert read_tree(queue.root) == before


def test_a_refresh_keeps_edits_made_in_the_queue_meanwhile(queue, tmp_path):
    (queue.files_directory / "new.c").write_text("edited in place\n")
    with pytest.raises(KvmeterError, match="has changed since"):
        patch_workflow.refresh(PatchQueue(queue.root, "10.0"), tmp_path / "work")
    assert (queue.files_directory / "new.c").read_text() == "edited in place\n"


def test_an_export_applies_with_git_am(queue, source, tmp_path):
    patches = patch_workflow.export(queue, source, tmp_path / "export")
    git(tmp_path / "work", "checkout", "-b", "mailed", patch_workflow.BASE_TAG)
    git(tmp_path / "work", "am", *patches, **IDENTITY)
    assert (len(patches), git(tmp_path / "work", "diff", "kvmeter")) == (2, b"")


def test_an_offset_is_allowed_but_no_fuzz(queue, tmp_path):
    write_changed(tmp_path / "moved", {"accel/kvm/kvm.c": b"first\n" + LINES})
    assert queue.patched_files(tmp_path / "moved")["accel/kvm/kvm.c"] == b"first\n" + HOOKED
    write_changed(tmp_path / "moved", {"accel/kvm/kvm.c": LINES.replace(b"line 7", b"other")})
    with pytest.raises(KvmeterError, match=r"0001-.* does not apply"):
        queue.patched_files(tmp_path / "moved")


def test_a_users_tree_is_keyed_by_its_content(source, tmp_path):
    upstream = tmp_path / "upstream"
    (upstream / "VERSION").touch()
    assert pristine_source(QEMU, "10.0", upstream) == source
    (upstream / "VERSION").write_text("10.0.4\n")
    edited = pristine_source(QEMU, "10.0", upstream)
    assert (edited.release, edited.key != source.key) == ("10.0.4", True)
    (upstream / "VERSION").write_text("9.2.0\n")
    with pytest.raises(KvmeterError, match=r"is QEMU 9\.2\.0; the patches are for 10\.0"):
        pristine_source(QEMU, "10.0", upstream)


def test_a_users_tree_chooses_its_version(tmp_path):
    write_changed(tmp_path / "new", UPSTREAM | {"VERSION": b"11.1.2\n"})
    check = ("patches", "check", "qemu", "--qemu-source", tmp_path / "new")
    assert_refused(kvmeter_as_typed(*check), "0001-", "does not apply")
    assert_refused(kvmeter_as_typed(*check, "--qemu=10.0"), "11.1.2, not 10.0: give --qemu 11.1")


def test_a_minimal_system_gets_the_security_archive_beside_its_mirror():
    main = ("http://mirror.example/debian/", "bookworm", "Debian")
    updates = ("http://mirror.example/debian/", "bookworm-updates", "Debian")
    security = ("http://mirror.example/debian-security/", "bookworm-security", "Debian-Security")
    assert likely_security_mirrors([updates, main]) == [security]
    assert likely_security_mirrors([main, security]) == []


def test_a_users_tarball(source, tmp_path):
    with tarfile.open(tmp_path / "qemu.tar.gz", "w:gz") as tarball:
        tarball.add(tmp_path / "upstream", "qemu-10.0.3")
    assert read_tree(pristine_source(QEMU, "10.0", tmp_path / "qemu.tar.gz").tree) == UPSTREAM


def test_an_interrupted_build_resumes_and_a_complete_one_is_kept():
    def build(out):
        with (out / "steps").open("a") as steps:
            steps.write("x")
        if (out / "steps").read_text() == "x":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        product("toy", "key", build)
    assert (product("toy", "key", build) / "steps").read_text() == "xx"
    assert (product("toy", "key", build) / "steps").read_text() == "xx"


def test_builds_at_once_take_turns():
    builds = []

    def build(out):
        builds.append(out)
        time.sleep(0.2)
        (out / "result").touch()

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: (product("toy", "key", build) / "result").exists(), range(4))
    assert (list(results), len(builds)) == ([True] * 4, 1)


def test_an_edit_touches_only_its_own_files(source, tmp_path):
    tree = tmp_path / "tree"
    write_changed(tree, UPSTREAM)
    lay_over(tree, {"accel/kvm/kvm.c": HOOKED, "kept.c": b"1", "gone.c": b"1"}, source.tree)
    subprocess.run(["touch", "-d", "2001-01-01", tree / "kept.c"], check=True)
    written = (tree / "kept.c").stat().st_mtime
    lay_over(tree, {"kept.c": b"1"}, source.tree)
    assert read_tree(tree) == UPSTREAM | {"kept.c": b"1"}
    assert (tree / "kept.c").stat().st_mtime == written


def test_a_failure_shows_the_failing_lines(tmp_path):
    script = "seq 500; echo 'x.c:3:1: error: no such thing'; seq 1000 1500; exit 1"
    with pytest.raises(KvmeterError, match=r"Building toys failed: see .*build\.log") as caught:
        Step("Building toys", tmp_path).run("sh", "-c", script)
    assert "x.c:3:1: error: no such thing" in caught.value.evidence.splitlines()[:3]
    assert "\n1500\n" in (tmp_path / "build.log").read_text()


def test_only_what_follows_the_stock_stats_may_move():
    stock = {"kvm.lock": (900, 8), "kvm_vcpu.arch.cr3": (0, 8), "kvm_vcpu.stat.exits": (8, 8)}
    stock["kvm_vcpu.stats_id"] = (16, 8)
    assert moved_fields(stock, stock | {"kvm_vcpu.stats_id": (99, 8)}) == []
    for name in ("kvm.lock", "kvm_vcpu.arch.cr3", "kvm_vcpu.stat.exits"):
        assert moved_fields(stock, stock | {name: (99, 8)}) == [name]


def test_what_is_not_a_source_tree_is_refused(tmp_path):
    assert_refused(kvmeter_as_typed("build", "--linux-source", tmp_path), "not Linux's source")
