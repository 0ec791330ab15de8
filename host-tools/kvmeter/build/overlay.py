# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep a long-lived build tree in step with a queue, touching as few files as can be."""

from pathlib import Path

from kvmeter.build.cache import Files, write_changed


def lay_over(tree: Path, files: Files, pristine: Path | None) -> None:
    """Put `files` into `tree`, and undo those of the last call that are no longer wanted."""
    record = tree.with_name(f"{tree.name}.laid")
    earlier = set(record.read_text().splitlines()) if record.exists() else set()
    # Recorded first, so that the next call can undo an interrupted one.
    record.write_text("\n".join(sorted(earlier | files.keys())))
    for name in earlier - files.keys():
        if pristine and (pristine / name).exists():
            write_changed(tree, {name: (pristine / name).read_bytes()})
        else:
            (tree / name).unlink(missing_ok=True)
    write_changed(tree, files)
