# SPDX-License-Identifier: GPL-2.0-or-later
"""Put the compiled BPF programs into the wheel, so that a host needs no compiler."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface  # type: ignore


class CompileBpf(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A checkout compiles the program as it runs, so that an edit to the source takes effect.
        if version == "editable":
            return
        sys.path.insert(0, str(Path(self.root, "host-tools")))
        from kvmeter.build.bpf_object import PLACES, compile_to

        self._scratch = tempfile.TemporaryDirectory()
        for name, place in PLACES.items():
            compile_to(compiled := Path(self._scratch.name, f"{name}.o"))
            build_data["force_include"][str(compiled)] = place
