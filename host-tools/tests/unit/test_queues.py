# SPDX-License-Identifier: GPL-2.0-or-later
"""The real queues are in the form that a refresh gives them."""

import pytest
from kvmeter.build import patch_workflow
from kvmeter.build.cache import read_tree


@pytest.mark.parametrize(("queue", "source"), [("kvm", "linux"), ("qemu", "qemu")])
def test_a_refresh_would_change_nothing_but_line_numbers(stack, queue, source):
    queue, source = getattr(stack, f"{queue}_queue"), getattr(stack, f"pristine_{source}")
    with patch_workflow.sparse_work_tree(queue, source) as tree:
        refreshed = patch_workflow.queue_files(tree, queue.series)
    stored = read_tree(queue.root, "files", queue.series)
    del stored[f"{queue.series}/base"]

    # Those move from one stable release to the next.
    def without_positions(files):
        return {n: [x for x in c.splitlines() if not x.startswith(b"@@")] for n, c in files.items()}

    assert without_positions(refreshed) == without_positions(stored)
