# SPDX-License-Identifier: GPL-2.0-or-later
"""Sign a module with the user's own key, as a kernel under Secure Boot demands."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvmeter.build.cache import content_key
from kvmeter.build.distribution.headers import Headers
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError

_PASSPHRASE = "KBUILD_SIGN_PIN"


@dataclass(frozen=True)
class Signer:
    private_key: Path
    certificate: Path
    # Of both files' content.
    key: str

    @classmethod
    def of(cls, private_key: Path, certificate: Path) -> Self:
        try:
            key = content_key(private_key.read_bytes(), certificate.read_bytes())
        except OSError as error:
            raise KvmeterError(
                f"cannot sign with {error.filename}: {error.strerror}; give a file you can read"
            ) from error
        return cls(private_key, certificate, key)

    def sign(self, module: Path, headers: Headers, step: Step) -> None:
        tool = headers.directory / "scripts/sign-file"
        digest = headers.config.get("CONFIG_MODULE_SIG_HASH", "sha256")
        pair = (self.private_key.absolute(), self.certificate.absolute())
        passphrase = {name: value for name, value in os.environ.items() if name == _PASSPHRASE}
        try:
            step.run(tool, digest, *pair, module, env=passphrase)
        except KvmeterError as error:
            raise KvmeterError(
                f"cannot sign with {self.private_key} and {self.certificate}: give a PEM key and "
                f"its own certificate, and any passphrase in {_PASSPHRASE}",
                error.evidence or str(error),
            ) from error
