# SPDX-License-Identifier: GPL-2.0-or-later
"""Pristine Linux and QEMU trees in the cache, from Debian or from the user's tree or tarball."""

import hashlib
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build import debian, snapshots
from kvmeter.build.cache import content_key, empty_directory, product
from kvmeter.build.requirements import require
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError, unknown_name

_BUILT_IN = (".config", "include/config", "arch/x86/include/generated")


def _linux_release(tree: Path) -> str:
    makefile = (tree / "Makefile").read_text(errors="replace")
    return ".".join(re.findall(r"^(?:VERSION|PATCHLEVEL|SUBLEVEL) = (\d+)", makefile, re.M))


def _qemu_release(tree: Path) -> str:
    return (tree / "VERSION").read_text(errors="replace").strip()


def _series(release: str) -> str:
    return ".".join(release.split(".")[:2])


@dataclass(frozen=True)
class Project:
    name: str
    title: str
    landmark: str
    read_release: Callable[[Path], str]
    # The versions that the patches are for.
    packages: dict[str, debian.Package]
    # The oldest version that is of use without the patches. None if none is.
    oldest: tuple[int, int] | None = None

    @property
    def option(self) -> str:
        return f"--{self.name}-source"


LINUX = Project(
    "linux",
    "Linux",
    "virt/kvm",
    _linux_release,
    {
        "6.12": debian.Package("linux-source-6.12"),
        "7.3": debian.Package("linux", "trixie-backports"),
    },
    oldest=(6, 1),
)
QEMU = Project(
    "qemu",
    "QEMU",
    "accel/kvm",
    _qemu_release,
    {
        "10.0": debian.Package("qemu", "trixie"),
        "11.1": debian.Package("qemu", "trixie-backports"),
    },
)


@dataclass(frozen=True)
class Source:
    """A tree that nothing may write to."""

    tree: Path
    release: str
    key: str
    # Whether it is a copy of the user's own source, which may be different next time.
    own: bool = False

    @property
    def series(self) -> str:
        return _series(self.release)


def series_of_tree(project: Project, own: Path | None) -> str | None:
    """None if there is no source that kvmeter can use. A tarball has to be unpacked for this."""
    if own and own.is_file():
        own = _copy_of(project, own) / "tree"
    if not own or not (own / project.landmark).is_dir():
        return None
    release = project.read_release(own)
    return None if _obstacle(project, release) else _series(release)


def pristine_source(project: Project, series: str, own: Path | None = None) -> Source:
    if own is None:
        if series not in project.packages:
            raise unknown_name(f"{project.title} series", series, project.packages)
        directory = product(project.name, series, lambda out: _from_debian(project, series, out))
        key = (directory / "key").read_text()
    else:
        if not own.exists():
            raise KvmeterError(f"{project.option} {own}: no such file or directory")
        _check(project, series, own if own.is_dir() else _copy_of(project, own) / "tree", own)
        directory = _copy_of(project, own)
        key = content_key(directory.name)
    tree = directory / "tree"
    return Source(tree, project.read_release(tree), key, own=own is not None)


def _obstacle(project: Project, release: str) -> str | None:
    if not project.oldest:
        fits = _series(release) in project.packages
        return None if fits else f"the patches are for {' and '.join(project.packages)}"
    if tuple(map(int, re.findall(r"\d+", release))) < project.oldest:
        return f"a lab needs {'.'.join(map(str, project.oldest))} or later"
    return None


def _check(project: Project, series: str, tree: Path, given: Path) -> None:
    if not (tree / project.landmark).is_dir():
        raise KvmeterError(
            f"{project.option} {given} is not {project.title}'s source: no {project.landmark} in it"
        )
    release = project.read_release(tree)
    found = f"{project.option} {given} is {project.title} {release}"
    if obstacle := _obstacle(project, release):
        raise KvmeterError(f"{found}; {obstacle}")
    if _series(release) != series:
        option = f"--{project.name}"
        known = _series(release) in project.packages
        remedy = f"give {option} {_series(release)}" if known else f"drop {option}"
        raise KvmeterError(f"{found}, not {series}: {remedy}")


def _from_debian(project: Project, series: str, out: Path) -> None:
    step = Step(f"Fetching {project.title} {series}", out)
    files = debian.download(project.packages[series], series, step, project.option)
    require("xz", "dpkg-source")
    if package := next(files.glob("*.deb"), None):
        step.run("dpkg-deb", "--extract", package, files)
        _unpack(next(files.glob("usr/src/*.tar.xz")), step)
    else:
        package = next(files.glob("*.dsc"))
        empty_directory(out / "tree").rmdir()
        step.run("dpkg-source", "--no-copy", "--extract", package, out / "tree")
    (out / "key").write_text(content_key(package.name, _file_digest(package)))
    shutil.rmtree(files)


def _copy_of(project: Project, own: Path) -> Path:
    def clean(step: Step, original: Path) -> None:
        # Kbuild refuses to build out of a tree that has been built in.
        if project is LINUX and any((original / name).exists() for name in _BUILT_IN):
            step.run("make", "mrproper", cwd=step.directory / "tree")

    def unpack(step: Step) -> None:
        _unpack(own.absolute(), step)
        clean(step, step.directory / "tree")

    if own.is_dir():
        return snapshots.snapshot(project.name, own, lambda step: clean(step, own))
    return snapshots.unpacked(project.name, own, unpack)


def _unpack(tarball: Path, step: Step) -> None:
    unpacked = empty_directory(step.directory / "unpacked")
    step.run("tar", "--extract", "--no-same-owner", "--file", tarball, cwd=unpacked)
    entries = list(unpacked.iterdir())
    top = entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked
    top.replace(empty_directory(step.directory / "tree"))


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
