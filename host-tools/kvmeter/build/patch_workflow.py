# SPDX-License-Identifier: GPL-2.0-or-later
"""Edit a queue in git: open a work tree, write it back, export it for `git am`, check it."""

import email
import email.policy
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parseaddr
from pathlib import Path

from kvmeter.build.cache import write_changed
from kvmeter.build.patch_queue import Entry, PatchQueue, format_series, git
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.cleanup import scratch_directory
from kvmeter.errors import KvmeterError

BASE_TAG = "pristine"
# What the queue was when the work tree was opened or last written back.
_QUEUE_KEY = ".git/kvmeter-queue"
# The one kind of new file that differs between versions, and so stays in the hook patches.
_PER_VERSION = "compat.h"
_STABLE_FORMAT = ("--zero-commit", "--no-signature", "--no-renames", "--abbrev=12")


def _commit(tree: Path, message: str, name: str, address: str, date: str) -> None:
    identity = {
        f"GIT_{role}_{field}": value
        for role in ("AUTHOR", "COMMITTER")
        for field, value in (("NAME", name), ("EMAIL", address), ("DATE", date))
    }
    git(tree, "commit", "--quiet", "--allow-empty", "-F-", stdin=message.encode(), **identity)


def _commit_queue(queue: PatchQueue, source: Source, tree: Path) -> None:
    """Make a repository of `tree`, with a commit for what is in it and one per patch."""
    git(tree, "init", "--quiet", "--initial-branch=kvmeter")
    git(tree, "config", "gc.auto", "0")
    git(tree, "add", "--all", "--force")
    _commit(tree, f"Import {source.release}", "kvmeter", "", "2000-01-01T00:00:00Z")
    git(tree, "tag", BASE_TAG)
    for patch in queue.patches:
        patch.apply(tree)
        git(tree, "add", "--force", "--", *patch.hooked_files, *patch.new_files)
        mail = email.message_from_string(patch.mail.decode(), policy=email.policy.default)
        subject = re.sub(r"^\[PATCH[^]]*\] ", "", mail["Subject"])
        body = re.split(r"^---$", patch.mail.decode().partition("\n\n")[2], flags=re.M)[0]
        _commit(tree, f"{subject}\n\n{body}", *parseaddr(mail["From"]), mail["Date"])


def open_work_tree(queue: PatchQueue, source: Source, tree: Path) -> None:
    require("git")
    if tree.exists():
        raise KvmeterError(f"{tree} exists and may hold edits: use it, or remove it first")
    queue.patched_files(source.tree)
    tree.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-a", "--reflink=auto", source.tree, tree], check=True)
    _commit_queue(queue, source, tree)
    (tree / _QUEUE_KEY).write_text(queue.key)


@contextmanager
def sparse_work_tree(queue: PatchQueue, source: Source) -> Iterator[Path]:
    """A work tree of the touched files alone, which is enough to format the patches."""
    require("git")
    with scratch_directory() as tree:
        write_changed(tree, queue.originals(source.tree))
        _commit_queue(queue, source, tree)
        yield tree


def _changed(tree: Path, commit: str, kinds: str) -> list[str]:
    listing = git(
        tree, "diff-tree", "-r", "--name-only", f"--diff-filter={kinds}", f"{commit}~", commit
    )
    return os.fsdecode(listing).splitlines()


def queue_files(tree: Path, queue: PatchQueue) -> dict[str, bytes]:
    """What the commits of a work tree come to, by path below the queue's root."""
    files: dict[str, bytes] = {}
    entries: list[Entry] = []
    commits = git(tree, "rev-list", "--reverse", f"{BASE_TAG}..HEAD").decode().split()
    for number, commit in enumerate(commits, 1):
        subject = git(tree, "log", "-1", "--format=%f", commit).decode().strip()
        added = {
            place: queue.file_names.get(place, place)
            for place in _changed(tree, commit, "A")
            if not place.endswith(_PER_VERSION)
        }
        hooked = [name for name in _changed(tree, commit, "ADMT") if name not in added]
        for name in hooked:
            if any(name in entry.files for entry in entries):
                raise KvmeterError(
                    f"commit {commit[:12]} changes {name}, which an earlier commit adds whole: "
                    "fold the change into that one (git commit --fixup, git rebase --autosquash)"
                )
        files |= {
            f"files/{n}": git(tree, "show", f"{commit}:{place}") for place, n in added.items()
        }
        entries.append(Entry(f"{number:04}-{subject[:60].rstrip('-.')}.patch", added))
        message = git(tree, "log", "-1", "--format=email", commit).replace(
            commit.encode(), b"0" * len(commit), 1
        )
        diff = b""
        if hooked:
            diff = git(tree, "diff", "--no-renames", f"{commit}~", commit, "--", *hooked)
        # Blob names would change with every stable release, and git apply needs none.
        diff = re.sub(rb"^index [0-9a-f]+\.\.[0-9a-f]+.*\n", b"", diff, flags=re.M)
        files[f"{queue.series}/{entries[-1].name}"] = message + b"---\n" + diff
    files[f"{queue.series}/series"] = format_series(entries).encode()
    return files


def refresh(queue: PatchQueue, tree: Path) -> None:
    if not (tree / _QUEUE_KEY).exists():
        raise KvmeterError(f"{tree} is not a work tree: open one first")
    if pending := git(tree, "status", "--porcelain"):
        raise KvmeterError(f"{tree} has uncommitted changes: commit them first", pending.decode())
    if git(tree, "branch", "--show-current").strip() == b"":
        raise KvmeterError(f"{tree} is on no branch: finish the rebase first")
    if (tree / _QUEUE_KEY).read_text() != queue.key:
        raise KvmeterError(
            f"{tree} is not for {queue.series}, or {queue.root} has changed since it was opened: "
            "give its version, or open a new work tree and carry your commits over to it"
        )
    files = queue_files(tree, queue)
    release = git(tree, "log", "-1", "--format=%s", BASE_TAG).split()[-1]
    files[f"{queue.series}/base"] = release + b"\n"
    write_changed(queue.root, files)
    owned = {queue.directory / patch.name for patch in queue.patches}
    owned |= {queue.files_directory / name for name in queue.file_names.values()}
    for path in owned - {queue.root / name for name in files} - queue.files_of_other_series():
        path.unlink()
    (tree / _QUEUE_KEY).write_text(PatchQueue(queue.root, queue.series).key)


def export(queue: PatchQueue, source: Source, out: Path) -> list[Path]:
    """Write the queue as whole patches, with files/ folded in."""
    if out.exists() and any(out.iterdir()):
        raise KvmeterError(f"{out} is not empty: remove it, or name another directory")
    with sparse_work_tree(queue, source) as tree:
        git(tree, "format-patch", *_STABLE_FORMAT, "-o", out.absolute(), BASE_TAG)
    return sorted(out.glob("*.patch"))


def check(queue: PatchQueue, source: Source, checkpatch_options: tuple[str, ...]) -> list[str]:
    """What is wrong with a queue: files that it does not list, and checkpatch's complaints."""
    require("perl")
    problems = [f"{path} is in no series" for path in queue.unlisted()]
    with scratch_directory() as out:
        for patch in export(queue, source, out):
            result = subprocess.run(
                ["perl", "scripts/checkpatch.pl", "--quiet", *checkpatch_options, patch],
                cwd=source.tree,
                capture_output=True,
                text=True,
            )
            if result.returncode:
                problems.append(f"{patch.name}:\n{result.stdout}{result.stderr}")
    return problems
