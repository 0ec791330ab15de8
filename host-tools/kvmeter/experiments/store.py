# SPDX-License-Identifier: GPL-2.0-or-later
"""A result directory: plan.json, and a file for each boot, written whole as soon as it ends."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import msgspec

from kvmeter.errors import KvmeterError
from kvmeter.experiments.results import Boot, Plan, Result

FORMAT = 1
PLAN = "plan.json"
BOOTS = "boots"
_T = TypeVar("_T")


def _write(path: Path, content: Plan | Boot) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        json.dump({"format": FORMAT, **asdict(content)}, file, indent=1)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _read(path: Path, kind: type[_T]) -> _T:
    try:
        content = json.loads(path.read_bytes())
        version = content.get("format") if isinstance(content, dict) else None
        if version != FORMAT:
            newer = isinstance(version, int) and version > FORMAT
            cause = "comes from a newer kvmeter: upgrade" if newer else "is not a kvmeter result"
            raise KvmeterError(f"{path} {cause}")
        return msgspec.convert(content, kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise KvmeterError(f"{path} is damaged: {error}") from error


def write_plan(directory: Path, plan: Plan) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    _write(directory / PLAN, plan)


def write_boot(directory: Path, boot: Boot) -> None:
    (directory / BOOTS).mkdir(exist_ok=True)
    _write(directory / BOOTS / f"{boot.number:04}.json", boot)


def read_result(directory: Path) -> Result:
    if not directory.is_dir():
        cause = "is not a directory" if directory.exists() else "does not exist"
        raise KvmeterError(f"{directory} {cause}: give the directory of a kvmeter run")
    if not (directory / PLAN).exists():
        raise KvmeterError(f"{directory} holds no result: it has no {PLAN}")
    plan = _read(directory / PLAN, Plan)
    boots = []
    for path in (directory / BOOTS).glob("[0-9]*.json"):
        if path.stem.isdecimal():
            boots.append(_read(path, Boot))
            if boots[-1].levels not in plan.design.configurations:
                raise KvmeterError(f"{path} is of another experiment than {directory / PLAN}")
    return Result(plan, tuple(sorted(boots, key=lambda boot: boot.number)))


def result_directories(directory: Path) -> list[Path]:
    """`directory` itself or, after `kvmeter run all`, those in it."""
    inner = sorted(path.parent for path in directory.glob(f"*/{PLAN}"))
    return [directory] if (directory / PLAN).exists() or not inner else inner
