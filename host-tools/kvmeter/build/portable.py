# SPDX-License-Identifier: GPL-2.0-or-later
"""This very kvmeter as files, for a machine that has no pip: a lab or a hypervisor."""

import compileall
import functools
import importlib.util
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvmeter.build.bpf_object import PLACES, bpf_object
from kvmeter.build.cache import content_key, product
from kvmeter.build.requirements import require

# What the monitoring commands import, each with the name that pip knows it by.
MONITORING_LIBRARIES = {
    "click": "click",
    "defusedxml": "defusedxml",
    "elftools": "pyelftools",
    "msgspec": "msgspec",
    "prometheus_client": "prometheus-client",
    "psutil": "psutil",
    "rich": "rich",
}
PYTHON = Path(sys.executable).resolve()
LAB_PACKAGES = "/packages"
_LAB_COMMAND = f"""\
#!{PYTHON}
import sys
sys.path[0] = "{LAB_PACKAGES}"
from kvmeter.cli.main import main
main()
"""
_UNUSED = {
    *("__pycache__", "site-packages", "dist-packages", "test", "tests"),
    *("idlelib", "tkinter", "lib2to3", "ensurepip", "distutils", "pydoc_data"),
}


def _files_below(directory: Path, place: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(directory.iterdir()):
        if path.is_file():
            yield f"{place}/{path.name}", path
        elif path.is_dir() and path.name not in _UNUSED and not path.name.startswith("config-"):
            yield from _files_below(path, f"{place}/{path.name}")


def package_files(libraries: Iterable[str]) -> dict[str, Path]:
    """The files of kvmeter and of these libraries, by their places in a directory of packages."""
    files = {place: bpf_object(name) for name, place in PLACES.items()}
    for name in ("kvmeter", *libraries):
        spec = importlib.util.find_spec(name)
        assert spec, name
        files |= _files_below(Path(str(spec.origin)).parent, name.replace(".", "/"))
    return files


def _is_loadable(library: Path) -> bool:
    return b"not found" not in subprocess.run(["ldd", library], capture_output=True).stdout


def _write_command(out: Path) -> None:
    (out / "kvmeter").write_text(_LAB_COMMAND)
    (out / "kvmeter").chmod(0o755)


@functools.cache
def lab_files() -> dict[str, Path]:
    """This Python, libbpf, and a kvmeter that can monitor and check a host, by their places."""
    # No program links to these. We load the first, and the C library the second, to end a thread.
    libraries = require("libbpf.so.1", "libgcc_s.so.1").values()
    command = product("lab-command", content_key(_LAB_COMMAND), _write_command) / "kvmeter"
    files = {str(path): path for path in (PYTHON, *libraries)} | {"/usr/local/bin/kvmeter": command}
    stdlib = sysconfig.get_path("stdlib")
    packages = package_files((*MONITORING_LIBRARIES, "debian"))
    for place, path in (
        *_files_below(Path(stdlib), stdlib),
        *((f"{LAB_PACKAGES}/{name}", path) for name, path in packages.items()),
    ):
        # A lab's files have no dates, so Python would compile each source again, and slowly.
        if path.suffix == ".py" and compileall.compile_file(path, quiet=2):
            files[f"{place}c"] = Path(importlib.util.cache_from_source(str(path)))
        elif path.suffix != ".so" or _is_loadable(path):
            files[place] = path
    return files
