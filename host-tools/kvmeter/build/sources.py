# SPDX-License-Identifier: GPL-2.0-or-later
"""Pristine Linux and QEMU trees in the cache, from Debian or from the user's tree or tarball."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build import debian
from kvmeter.build.cache import content_key, empty_directory, product
from kvmeter.build.requirements import require
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError, unknown_name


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
    packages: dict[str, debian.Package]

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

    @property
    def series(self) -> str:
        return _series(self.release)


def series_of_tree(project: Project, own: Path | None) -> str | None:
    """None for a tarball, which takes long to look into, and where there are no patches."""
    if not own or not (own / project.landmark).is_dir():
        return None
    series = _series(project.read_release(own))
    return series if series in project.packages else None


def pristine_source(project: Project, series: str, own: Path | None = None) -> Source:
    if series not in project.packages:
        raise unknown_name(f"{project.title} series", series, project.packages)
    if own is None:
        directory = product(project.name, series, lambda out: _from_debian(project, series, out))
    else:
        if not own.exists():
            raise KvmeterError(f"{project.option} {own}: no such file or directory")
        if own.is_dir():
            _check(project, series, own, own)
        directory = product(
            project.name,
            content_key(series, _content_of(own)),
            lambda out: _from_user(project, series, own, out),
        )
    tree = directory / "tree"
    return Source(tree, project.read_release(tree), (directory / "key").read_text())


def _check(project: Project, series: str, tree: Path, given: Path) -> None:
    if not (tree / project.landmark).is_dir():
        raise KvmeterError(
            f"{project.option} {given} is not {project.title}'s source: no {project.landmark} in it"
        )
    release = project.read_release(tree)
    found = f"{project.option} {given} is {project.title} {release}"
    if _series(release) not in project.packages:
        raise KvmeterError(f"{found}; the patches are for {' and '.join(project.packages)}")
    if _series(release) != series:
        raise KvmeterError(f"{found}, not {series}: give --{project.name} {_series(release)}")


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


def _from_user(project: Project, series: str, own: Path, out: Path) -> None:
    step = Step(f"Copying {own}", out)
    tree = out / "tree"
    if own.is_dir():
        shutil.copytree(
            own,
            empty_directory(tree),
            symlinks=True,
            ignore=shutil.ignore_patterns(".git"),
            dirs_exist_ok=True,
        )
    else:
        _unpack(own.absolute(), step)
    _check(project, series, tree, own)
    # Kbuild refuses to build out of a tree that has been built in.
    if project is LINUX and (tree / ".config").exists():
        step.run("make", "mrproper", cwd=tree)
    (out / "key").write_text(content_key(out.name))


def _unpack(tarball: Path, step: Step) -> None:
    unpacked = empty_directory(step.directory / "unpacked")
    step.run("tar", "--extract", "--no-same-owner", "--file", tarball, cwd=unpacked)
    entries = list(unpacked.iterdir())
    top = entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked
    top.replace(empty_directory(step.directory / "tree"))


def _file_digest(path: Path) -> bytes:
    if path.is_symlink() and not path.is_file():
        return os.fsencode(path.readlink())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = sorted(name for name in subdirectories if name != ".git")
        yield from (Path(directory, name) for name in sorted(names) if name != ".git")


def _content_of(path: Path) -> str:
    """A key for a tree or tarball. It is read again only when a size or a time has changed."""
    files = list(_walk(path.resolve()))
    stats = ((file, file.lstat()) for file in files)
    fingerprint = content_key(*(f"{file} {s.st_size} {s.st_ctime_ns}" for file, s in stats))

    def digest(out: Path) -> None:
        root = path.resolve()
        digests = {str(file.relative_to(root)): _file_digest(file) for file in files}
        (out / "key").write_text(content_key(digests))

    return (product("digest", fingerprint, digest) / "key").read_text()
