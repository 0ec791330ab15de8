# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep a kernel's build tree in step with a source that changes, so that make compiles little."""

import json
import os
import re

from kvmeter.build.cache import cache_root, content_key, empty_directory, is_complete, locked
from kvmeter.build.snapshots import Manifest, load, save, scan, update
from kvmeter.build.sources import LINUX, Source, pristine_source
from kvmeter.build.steps import Step

_KCONFIG_INPUT = re.compile(r"Kconfig|\.config$|^scripts/kconfig/")


def work_name(source: Source, fragments: tuple[str, ...]) -> str:
    """The directory of the cache in which a source that never changes is built."""
    return f"kernel-work-{content_key(source.key, *fragments)}"


def _start_from_debian(step: Step, series: str, fragments: tuple[str, ...]) -> bool:
    """Copy the build of Debian's source of this version, if the cache has one."""
    if not is_complete(cache_root() / f"{LINUX.name}-{series}"):
        return False
    name = work_name(pristine_source(LINUX, series), fragments)
    if not (cache_root() / name / "configured-with").exists():
        return False
    work = step.directory
    with locked(name) as debian:
        step.run("cp", "-alT", debian / "tree", work / "tree")
        step.run("cp", "-aT", debian / "objects", work / "objects")
    # Kbuild records each object's command and inputs in these files, with absolute paths.
    for record in (*work.glob("objects/**/.*.cmd"), *work.glob("objects/**/.*.d")):
        record.write_bytes(record.read_bytes().replace(os.fsencode(debian), os.fsencode(work)))
    return True


def _manifest(source: Source) -> Manifest:
    return load(source.tree.with_name("files")) or scan(source.tree, {})


def follow(step: Step, source: Source, fragments: tuple[str, ...]) -> str:
    """Make `tree` in the step's directory like `source`. Returns a key of Kconfig's input."""
    tree, record = step.directory / "tree", step.directory / "files"
    wanted = _manifest(source)
    if not record.exists():
        empty_directory(tree)
        empty_directory(step.directory / "objects")
        if _start_from_debian(step, source.series, fragments):
            save(record, scan(tree, {}))
        else:
            step.run("cp", "-alT", source.tree, tree)
            save(record, wanted)
    if (has := load(record)) != wanted:
        # If we are interrupted, the next call must not trust any file that we may have touched.
        touched = {name for name, _ in has.items() ^ wanted.items()}
        save(record, has | dict.fromkeys(touched, "unknown"))
        update(tree, has, source.tree, wanted)
        save(record, wanted)
    return content_key(json.dumps(sorted(e for e in wanted.items() if _KCONFIG_INPUT.search(e[0]))))
