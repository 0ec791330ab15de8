# SPDX-License-Identifier: GPL-2.0-or-later
"""Free the cache, which may be in a directory that holds other things too."""

import fcntl
import os
import re
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from kvmeter.build.cache import cache_root, is_complete
from kvmeter.errors import KvmeterError

# Every directory that kvmeter makes has such a lock beside it.
_LOCK = re.compile(r"\.(?P<name>[\w-]+-[0-9a-f]{16}|(?P<source>(linux|qemu)-\d+\.\d+))\.lock")
# A directory such as linux-6.12 may be the user's too, so only these go from it.
_IN_A_SOURCE = (".complete", "key", "build.log", "apt", "download", "unpacked", "tree")
_BLOCK_BYTES = 512


def _remove(path: Path) -> int:
    """Returns the bytes freed. Links are not followed, and a file is freed with its last name."""
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        path.unlink()
        return status.st_blocks * _BLOCK_BYTES if status.st_nlink == 1 else 0
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        path.chmod(0o700)
    # Files first: they mark work as done, and must not outlast it if we are interrupted.
    freed = sum(map(_remove, sorted(path.iterdir(), key=Path.is_dir)))
    path.rmdir()
    return freed + status.st_blocks * _BLOCK_BYTES


def _remove_source(directory: Path) -> int:
    freed = sum(_remove(directory / n) for n in _IN_A_SOURCE if os.path.lexists(directory / n))
    with suppress(OSError):
        directory.rmdir()
    return freed


def _hold(lock: Path, directory: Path, held: ExitStack) -> None:
    try:
        fcntl.flock(held.enter_context(lock.open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise KvmeterError(
            f"a build is using {directory}: let it finish or stop it, then clean again"
        ) from None


def clean_cache() -> int:
    """Remove all that kvmeter has built and fetched, and return the bytes freed."""
    root = cache_root()
    ours = {lock: m for lock in sorted(root.glob(".*.lock")) if (m := _LOCK.fullmatch(lock.name))}
    freed = 0
    with ExitStack() as held:
        for lock, match in ours.items():
            # Nothing locks a finished product again, and there may be too many to hold open.
            if not is_complete(root / match["name"]):
                _hold(lock, root / match["name"], held)
        for lock, match in ours.items():
            directory = root / match["name"]
            if directory.is_dir() and not directory.is_symlink():
                freed += (_remove_source if match["source"] else _remove)(directory)
            lock.unlink()
    return freed
