# SPDX-License-Identifier: GPL-2.0-or-later
"""Run the exporter, and read its metrics."""

import re
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager

from kvmeter.cleanup import owned_process
from prometheus_client.parser import text_string_to_metric_families
from simulated_qemu import serving
from support import KVMETER, PATIENCE, kvmeter, wait_until

EVERYTHING = frozenset({"cr3", "invpcid", "invlpg", "timing"})
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(url, method="GET", **headers):
    headers = {name.replace("_", "-"): text for name, text in headers.items()}
    return _direct.open(urllib.request.Request(url, None, headers, method=method), None, PATIENCE)


def get(url):
    with ask(url) as reply:
        return reply.read().decode()


@contextmanager
def exporter(directory, *arguments):
    log = directory / "exporter.log"
    argv = [KVMETER, "export", "--port", "0", *map(str, arguments)]
    with log.open("w") as file, owned_process(argv, stderr=file, cwd=directory) as process:
        wait_until(lambda: "\n" in log.read_text() or process.poll(), "the exporter")
        yield re.match(r"Serving (http://127\.0\.0\.1:\d+/metrics)\n", log.read_text())[1]


def series(text, name, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"kvmeter_{name}" and labels.items() <= sample.labels.items()
    ]


def value(text, name, **labels):
    (sample,) = series(text, name, **labels)
    return sample.value


def once(directory, *arguments, **vms):
    with ExitStack() as stack:
        for name, vm in vms.items():
            stack.enter_context(serving(vm, directory / name))
        sockets = (f"--qmp={name}" for name in vms)
        result = kvmeter("export", "--once", *sockets, *arguments, cwd=directory)
    assert result.returncode == 0, result.stderr
    return result.stdout
