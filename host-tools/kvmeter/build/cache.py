# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache of builds: a directory per product, named after the content of its inputs."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kvmeter.errors import KvmeterError
from kvmeter.progress import log

Files = Mapping[str, bytes]


def cache_root() -> Path:
    if chosen := os.environ.get("KVMETER_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kvmeter"


def data_directory(name: str) -> Path:
    """kvm-patches, qemu-patches or guest-tests: the checkout's, or else the installed copy."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "data" / name
    return installed if installed.is_dir() else package.parents[1] / name


def read_tree(directory: Path, *parts: str) -> dict[str, bytes]:
    """The files below `directory`, or below those of its subdirectories that are named."""
    roots = [directory / part for part in parts] or [directory]
    paths = sorted(path for root in roots for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def write_changed(directory: Path, files: Files) -> None:
    """Write only the files that differ, so that make rebuilds only what depends on those."""
    for name, content in files.items():
        path = directory / name
        if not path.is_file() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and path.stat().st_nlink > 1:
                path.unlink()  # or the write would reach a pristine tree
            path.write_bytes(content)


def content_key(*inputs: str | bytes | Files) -> str:
    digest = hashlib.sha256()
    for item in inputs:
        if isinstance(item, Mapping):
            item = content_key(*(part for pair in sorted(item.items()) for part in pair))
        digest.update(hashlib.sha256(os.fsencode(item)).digest())
    return digest.hexdigest()[:16]


def empty_directory(path: Path) -> Path:
    if path.exists():
        shutil.rmtree(path)
    path.mkdir(parents=True)
    return path


@contextmanager
def locked(name: str) -> Iterator[Path]:
    """Take a directory of the cache for ourselves, with whatever an earlier build left in it."""
    directory = cache_root() / name
    # Neither Kbuild nor QEMU's configure works under such a path.
    if any(character.isspace() or character == ":" for character in str(directory)):
        raise KvmeterError(
            f"cannot build in {cache_root()}: set KVMETER_CACHE to a path without spaces or colons"
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = (directory.parent / f".{name}.lock").open("w")
    except OSError as error:
        raise KvmeterError(
            f"cannot write to {cache_root()}: {error.strerror}; set KVMETER_CACHE to another place"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another build of %s", name)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield directory


def is_complete(directory: Path) -> bool:
    return (directory / ".complete").exists()


def product(name: str, key: str, build: Callable[[Path], None]) -> Path:
    """The directory that `build` fills, built unless it is complete. It never changes again."""
    directory = cache_root() / f"{name}-{key}"
    if not is_complete(directory):
        with locked(directory.name):
            if not is_complete(directory):
                build(directory)
                (directory / ".complete").touch()
    return directory
