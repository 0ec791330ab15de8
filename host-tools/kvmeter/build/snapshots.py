# SPDX-License-Identifier: GPL-2.0-or-later
"""Follow a tree that its owner keeps editing, at a cost that grows with the edit.

We only read the user's tree. Each state of it is copied to a snapshot in the cache, which shares
its unchanged files with the snapshot before it, as hard links.
"""

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from kvmeter.build.cache import (
    cache_root,
    content_key,
    empty_directory,
    is_complete,
    locked,
    product,
    recent,
)
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError

# The digest of each file and link of a tree, by its path there.
Manifest = dict[str, str]

# Git's own files, and the bulk of what a build leaves behind.
_NOT_SOURCE = re.compile(r"\.git|\.tmp_.*|\..*\.cmd|.*\.(o|a|ko|mod|mod\.c)|vmlinux(\.unstripped)?")


def load(path: Path) -> dict[str, str]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def save(path: Path, entries: dict[str, str]) -> None:
    """Whole or not at all. It does not wait for the disk, which a copy of a tree keeps busy."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(entries))
    partial.replace(path)


def digest(path: Path) -> str:
    if path.is_symlink():
        # The file that it points to may be outside the tree, where nothing else sees an edit.
        target = digest(path.resolve()) if path.is_file() else ""
        return content_key(str(path.readlink()), target)
    # hashlib.file_digest takes twice as long over many small files.
    content = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        executable = bool(os.fstat(file.fileno()).st_mode & stat.S_IXUSR)
        while block := file.read(1 << 16):
            content.update(block)
    return content_key(str(executable), content.digest())


def _walk(directory: str, prefix: str, cache: str) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(directory) as listing:
        entries = list(listing)
    # Only the output directory of a `make O=` has both of these.
    if prefix and {".config", "source"} <= {entry.name for entry in entries}:
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            if entry.name != ".git" and entry.path != cache:
                yield from _walk(entry.path, f"{prefix}{entry.name}/", cache)
        elif (entry.is_symlink() or entry.is_file()) and not _NOT_SOURCE.fullmatch(entry.name):
            yield prefix + entry.name, entry.stat(follow_symlinks=False)


def _signature(name: str, status: os.stat_result) -> str:
    return f"{name} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


def scan(tree: Path, digests: dict[str, str]) -> Manifest:
    """`digests` remembers them from scan to scan, so that only changed files are read."""
    known, manifest = digests.copy(), {}
    digests.clear()
    for name, status in _walk(str(tree.resolve()), "", str(cache_root().resolve())):
        signature = _signature(name, status)
        earlier = None if stat.S_ISLNK(status.st_mode) else known.get(signature)
        manifest[name] = digests[signature] = earlier or digest(tree / name)
    return manifest


def update(tree: Path, has: Manifest, origin: Path, wanted: Manifest) -> None:
    """Make `tree` like `origin`. Only the files that differ get a new time, for make to see."""
    for name in has.keys() - wanted.keys():
        _remove(tree / name)
    for name in (name for name in wanted if has.get(name) != wanted[name]):
        # A write in place would reach every other tree that shares the file.
        _remove(tree / name)
        if os.path.lexists(origin / name):
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(origin / name, tree / name, follow_symlinks=False)


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except IsADirectoryError:
        shutil.rmtree(path)
    except (FileNotFoundError, NotADirectoryError):
        pass


def snapshot(name: str, own: Path, clean: Callable[[Step], None]) -> Path:
    """A directory with a copy of `own` as `tree`, and with its manifest as `files`.

    `clean` removes generated files from that copy. It is called only if some may have come in.
    """
    with locked(recent(f"{name}-index", content_key(str(own.resolve())))) as index:
        digests = load(index / "digests")
        manifest = scan(own, digests)
        save(index / "digests", digests)
        key = content_key(json.dumps(manifest, sort_keys=True))
        last_key = load(index / "last").get("key", key)

        def copy(out: Path) -> None:
            step = Step(f"Copying the changes in {own}", out)
            tree, has = empty_directory(out / "tree"), {}
            if is_complete(last := cache_root() / recent(name, last_key)):
                step.run("cp", "-alT", last / "tree", tree)
                has = load(last / "files")
            changed = [file for file in manifest if has.get(file) != manifest[file]]
            has_new_files = not all(os.path.lexists(tree / file) for file in changed)
            update(tree, has, own, manifest)
            for file in changed:
                if _signature(file, (own / file).lstat()) not in digests:
                    raise KvmeterError(f"{own / file} changed while it was copied: try again")
            if has_new_files:
                clean(step)
            save(out / "files", manifest)

        directory = product(name, key, copy, transient=True)
        save(index / "last", {"key": key})
    return directory


def unpacked(name: str, tarball: Path, unpack: Callable[[Step], None]) -> Path:
    """Like snapshot(), for a tarball. `unpack` makes `tree` in its step's directory."""

    def build(out: Path) -> None:
        unpack(Step(f"Unpacking {tarball}", out))
        save(out / "files", scan(out / "tree", {}))

    return product(name, digest(tarball.resolve()), build, transient=True)
