# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter build: make the labs or the packages for a real host, and say where they are."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from kvmeter.build.cache import cache_root
from kvmeter.build.cleaning import clean_cache
from kvmeter.build.distribution.deb import copy_out
from kvmeter.build.distribution.headers import find_headers
from kvmeter.build.distribution.modules_package import build_modules_package, patched_for_headers
from kvmeter.build.distribution.qemu_package import build_qemu_package
from kvmeter.build.distribution.signing import Signer
from kvmeter.build.distribution.source import matching_source
from kvmeter.build.qemu import build_qemu
from kvmeter.build.stack import Stack
from kvmeter.errors import KvmeterError
from kvmeter.output.formats import Json, print_json
from kvmeter.output.terminal import print_table, print_text
from kvmeter.progress import log


def clean(output: str) -> None:
    freed = clean_cache()
    if output == "json":
        print_json({"cache": str(cache_root()), "freed_bytes": freed})
    else:
        print_text(f"Freed {freed / 2**20:,.1f} MiB in {cache_root()}")


def _show(releases: dict[str, str], paths: dict[str, Path], details: Json, output: str) -> None:
    places = {name: str(path) for name, path in paths.items()}
    if output == "json":
        print_json({"releases": releases, "paths": places} | details)
    else:
        rows = [[f"{name} release", release] for name, release in releases.items()]
        print_table(["what", "is"], [*rows, *places.items()], left=2)


def _try_qemu(stack: Stack) -> None:
    """A failure is left for the main thread to meet again, and to report."""
    with suppress(KvmeterError, OSError):
        build_qemu(stack.pristine_qemu, stack.qemu_queue)


def build_labs(stack: Stack, output: str) -> None:
    releases = stack.prepare()
    if stack.patch_obstacle:
        log.warning("Building only the stock KVM, because %s", stack.patch_obstacle)
    # Each build has stretches that use only one core, which the other one fills.
    threading.Thread(target=_try_qemu, args=(stack,), daemon=True).start()
    paths = {"kernel": stack.kernel.image, "kvm_stock": stack.kernel.stock_modules}
    if not stack.patch_obstacle:
        paths["kvm_patched"] = stack.patched_modules
        paths["kernel_with_switches"] = stack.with_switches.kernel.image
    paths |= {
        "qemu": stack.qemu_program,
        "bare_guests": stack.bare_guests,
        "linux_programs": stack.linux_programs / "bin",
        "linux_initrd": stack.linux_initrd,
    }
    _show(releases, paths, {}, output)


def build_packages(
    stack: Stack,
    release: str | None,
    signer: Signer | None,
    qemu: bool,
    out: Path | None,
    output: str,
) -> None:
    releases, paths = {}, {}
    details: Json = {}
    if out:
        out.mkdir(parents=True, exist_ok=True)
        if not os.access(out, os.W_OK):
            raise KvmeterError(f"--out {out} is not a directory that you can write to")
    if release:
        headers = find_headers(release)
        source = matching_source(headers, stack.linux_source)
        modules = build_modules_package(
            headers, source, patched_for_headers(headers, source), signer
        )
        releases["linux"], paths["modules_package"] = source.release, modules.path
        details["modules"] = {
            "kernel": release,
            "headers": str(headers.directory),
            "depends": modules.control.depends,
            "signed": signer is not None,
            "changed_symbols": modules.changed_symbols,
        }
    if qemu:
        paths["qemu_package"] = build_qemu_package(stack)
        releases["qemu"] = stack.pristine_qemu.release
    if out:
        paths = {name: copy_out(path, out) for name, path in paths.items()}
    _show(releases, paths, details, output)
