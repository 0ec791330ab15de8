# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter as pip installs it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kvmeter.build.bpf_object import PLACES, bpf_object
from kvmeter.version import VERSION
from support import KVMETER, PATIENCE, slow

CHECKOUT = Path(__file__).parents[3]
SMALL = 'workloads = "getppid"\nfactors.pti = ["off", "on"]\nskip = { pti = "off" }\n'
GUEST_WITHOUT_PCID = CHECKOUT / "host-tools/tests/fixtures/doctor/guest-ivybridge.cpuinfo"


def run(*argv, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        argv, cwd=cwd, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def repository(directory):
    """The checkout as it stands, committed."""
    directory.mkdir()
    for name in ("pyproject.toml", "README.md", "COPYING", ".gitignore"):
        shutil.copy(CHECKOUT / name, directory)
    for name in ("LICENSES", "guest-tests", "host-tools", "kvm-patches", "qemu-patches"):
        shutil.copytree(CHECKOUT / name, directory / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "--all"), (*identity, "commit", "--message=Test")):
        run("git", *arguments, cwd=directory)
    return directory


@pytest.mark.parametrize("way", [slow("wheel"), "git"])
def test_an_installed_kvmeter_works_by_itself(tmp_path, way):
    source = repository(tmp_path / "source")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, kvmeter = (tmp_path / "venv/bin" / name for name in ("pip", "kvmeter"))
    wanted = f"git+file://{source}"
    if way == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", "dist", source, cwd=tmp_path)
        (wanted,) = (tmp_path / "dist").iterdir()
    run(pip, "install", "--no-compile", wanted, cwd=tmp_path)
    shutil.rmtree(source)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for name, place in PLACES.items():
        assert (packages / place).read_bytes() == bpf_object(name).read_bytes()
    assert not (packages / "ziglang").exists()

    def as_json(*arguments, program=kvmeter, status=0):
        return json.loads(run(program, *arguments, "--format", "json", cwd=tmp_path, status=status))

    assert run(kvmeter, "--version", cwd=tmp_path) == f"kvmeter {VERSION}\n"
    # Builds are named after their inputs, so these are the same only if every source came along.
    assert as_json("build") == as_json("build", program=KVMETER)
    counted = as_json("count", "@counts", "--host", "amd", "--trap", "cr3")
    assert counted["vcpus"][0]["counters"]["cr3_writes_noflush"] == 71
    assert "\nok 1" in run(
        kvmeter, "test", "features", "--host", "amd", "--format", "tap", cwd=tmp_path
    )

    assert "virtualization" in run(kvmeter, "run", "--list", cwd=tmp_path)
    (tmp_path / "mine.toml").write_text(SMALL)
    assert as_json("run", "mine.toml", "--host", "amd", "--quick", "--out", "out")["experiments"]
    assert "getppid" in (tmp_path / "out/report.html").read_text()

    findings = as_json("doctor", "--guest-info", GUEST_WITHOUT_PCID, status=1)["findings"]
    assert [finding["id"] for finding in findings] == ["pti-without-pcid"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("kvmeter sel", "selfcheck"),
        ("kvmeter run ri", "ring-switch"),
        ("kvmeter count --host-k", "--host-kernel"),
    ],
)
def test_completion_in_bash(tmp_path, line, expected):
    script = (
        f'PATH={Path(KVMETER).parent}:$PATH; eval "$(kvmeter completion bash)";'
        f"COMP_WORDS=({line});"
        f'COMP_CWORD={line.count(" ")}; _kvmeter_completion kvmeter; echo "${{COMPREPLY[@]}}"'
    )
    assert run("bash", "-c", script, cwd=tmp_path).split() == [expected]
