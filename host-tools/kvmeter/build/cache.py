# SPDX-License-Identifier: GPL-2.0-or-later
"""The cache of builds: a directory per product, named after the content of its inputs."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from kvmeter.errors import KvmeterError
from kvmeter.progress import log

Files = Mapping[str, bytes]

# How many directories of each name recent() keeps.
KEPT = 4
# The descriptors by which this process holds such directories, by name and then by path.
_held: dict[str, dict[Path, int]] = {}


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
def _writing() -> Iterator[None]:
    # Neither Kbuild nor QEMU's configure works under such a path.
    if any(character.isspace() or character == ":" for character in str(cache_root())):
        raise KvmeterError(
            f"cannot build in {cache_root()}: set KVMETER_CACHE to a path without spaces or colons"
        )
    try:
        yield
    except OSError as error:
        raise KvmeterError(
            f"cannot write to {cache_root()}: {error.strerror}; set KVMETER_CACHE to another place"
        ) from error


def _lock_of(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.lock")


@contextmanager
def locked(name: str) -> Iterator[Path]:
    """Take a directory of the cache for ourselves, with whatever an earlier build left in it."""
    directory = cache_root() / name
    with _writing():
        directory.mkdir(parents=True, exist_ok=True)
        lock = _lock_of(directory).open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another build of %s", name)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield directory


def is_complete(directory: Path) -> bool:
    return (directory / ".complete").exists()


def _hold(directory: Path) -> int:
    """A shared lock on the directory itself, which keeps other processes from evicting it."""
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            descriptor = os.open(directory, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                _lock_of(directory).touch()
                return descriptor
            os.close(descriptor)


def _evict(directory: Path) -> None:
    with suppress(FileNotFoundError, BlockingIOError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:
                # Files first: they mark work as done, and must not outlast it.
                for path in sorted(directory.iterdir(), key=Path.is_dir):
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)
                _lock_of(directory).unlink(missing_ok=True)
                directory.rmdir()
        finally:
            os.close(descriptor)


def _last_use(directory: Path) -> int:
    try:
        return _lock_of(directory).stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def recent(name: str, key: str) -> str:
    """Name a directory for something that changes with every edit of the user's.

    Only the KEPT that were used last stay in the cache, and any that another process is using.
    """
    directory = cache_root() / f"recent-{name}-{key}"
    held = _held.setdefault(name, {})
    with _writing():
        earlier = held.pop(directory, None)
        held[directory] = _hold(directory)
        if earlier is not None:
            os.close(earlier)
        if len(held) > KEPT:
            os.close(held.pop(next(iter(held))))
        peers = cache_root().glob(f"recent-{name}-{'[0-9a-f]' * len(key)}")
        for old in sorted(peers, key=_last_use)[:-KEPT]:
            _evict(old)
    return directory.name


def product(name: str, key: str, build: Callable[[Path], None], transient: bool = False) -> Path:
    """The directory that `build` fills, built unless it is complete. It never changes again.

    A `transient` one stays only as long as recent() keeps it.
    """
    directory = cache_root() / (recent(name, key) if transient else f"{name}-{key}")
    if not is_complete(directory):
        with locked(directory.name):
            if not is_complete(directory):
                build(directory)
                (directory / ".complete").touch()
    return directory
