# SPDX-License-Identifier: GPL-2.0-or-later
"""A result directory: plan.json, and a file for each boot, written whole as soon as it ends."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import msgspec

from kvmeter.errors import KvmeterError
from kvmeter.experiments.results import Boot, Plan, Result
from kvmeter.output.files import replacing
from kvmeter.text import read_regular

FORMAT = 1
PLAN = "plan.json"
BOOTS = "boots"
_MAX_MIB = 4
_T = TypeVar("_T")


def _write(path: Path, content: Plan | Boot) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": FORMAT, **asdict(content)}, indent=1).encode() + b"\n")


def _read(path: Path, kind: type[_T]) -> _T:
    if len(text := read_regular(path, _MAX_MIB << 20)) == _MAX_MIB << 20:
        raise KvmeterError(f"{path} is damaged: it has {_MAX_MIB} MiB or more")
    try:
        content = json.loads(text)
        version = content.get("format") if isinstance(content, dict) else None
        if version != FORMAT:
            newer = isinstance(version, int) and version > FORMAT
            cause = "comes from a newer kvmeter: upgrade" if newer else "is not a kvmeter result"
            raise KvmeterError(f"{path} {cause}")
        return msgspec.convert(content, kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise KvmeterError(f"{path} is damaged: {error}") from error


def has_files(directory: Path) -> bool:
    return directory.is_dir() and any(not p.name.endswith(".partial") for p in directory.iterdir())


def check_directory(directory: Path, resume: bool) -> None:
    path = directory.absolute()
    existing = next(each for each in (path, *path.parents) if each.exists() or each.is_symlink())
    if not existing.is_dir():
        raise KvmeterError(f"{existing} is not a directory: give another --out")
    try:
        with tempfile.TemporaryFile(buffering=0, dir=existing) as trial:
            trial.write(b"There is room.")
    except OSError as error:
        raise KvmeterError(
            f"cannot write to {directory}: {error.strerror}; give another --out"
        ) from None
    if has_files(directory) and not resume:
        raise KvmeterError(
            f"{directory} is not empty: give another --out, or go on with its run by --resume"
        )


@contextmanager
def held(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KvmeterError(f"another run is writing to {directory}") from None
        yield
    finally:
        os.close(descriptor)


def boot_path(directory: Path, number: int) -> Path:
    return directory / BOOTS / f"{number:04}.json"


def write_plan(directory: Path, plan: Plan) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    _write(directory / PLAN, plan)


def write_boot(directory: Path, boot: Boot) -> None:
    (directory / BOOTS).mkdir(exist_ok=True)
    _write(boot_path(directory, boot.number), boot)


def read_result(directory: Path) -> Result:
    if not directory.is_dir():
        cause = "is not a directory" if directory.exists() else "does not exist"
        raise KvmeterError(f"{directory} {cause}: give the directory of a kvmeter run")
    if not (directory / PLAN).exists():
        raise KvmeterError(f"{directory} holds no result: it has no {PLAN}")
    plan = _read(directory / PLAN, Plan)
    boots, damaged = [], []
    for path in sorted((directory / BOOTS).glob("[0-9]*.json")):
        if path.stem.isdecimal():
            try:
                boot = _read(path, Boot)
                if path != boot_path(directory, boot.number):
                    raise KvmeterError(f"{path} is damaged: it holds boot {boot.number}")
                boots.append(boot)
            except KvmeterError as error:
                damaged.append(str(error))
    return Result(plan, tuple(sorted(boots, key=lambda boot: boot.number)), tuple(damaged))


def result_directories(directory: Path) -> list[Path]:
    """`directory` itself or, after `kvmeter run all`, those in it."""
    inner = sorted(path.parent for path in directory.glob(f"*/{PLAN}"))
    return [directory] if (directory / PLAN).exists() or not inner else inner
