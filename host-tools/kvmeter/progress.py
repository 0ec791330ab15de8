# SPDX-License-Identifier: GPL-2.0-or-later
"""Progress lines. They go to standard error, and only when a command asks for them."""

import logging
import sys

log = logging.getLogger("kvmeter")
log.addHandler(logging.NullHandler())


def show_progress() -> None:
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
