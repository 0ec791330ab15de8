# SPDX-License-Identifier: GPL-2.0-or-later
"""The package of --modules-for, on Debian's own kernel."""

import json
import os
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import bpf_checks
import pytest
from checks import assert_events_exact, picked, run_counts
from debian_kernel import KVMGT, as_debian_host, installed, system_program
from kvmeter.build.cache import write_changed
from kvmeter.build.distribution.debian_kernel import debian_kernel
from kvmeter.build.distribution.headers import find_headers
from kvmeter.build.distribution.modules_package import build_modules_package, patched_for_headers
from kvmeter.build.distribution.source import matching_source
from kvmeter.build.kernel_modules import MODULES
from kvmeter.build.portable import lab_files
from kvmeter.counters import names
from kvmeter.counters.counting import count
from kvmeter.errors import KvmeterError
from kvmeter.hosts.kvm import KvmChoice
from kvmeter.hosts.lab import boot_lab
from kvmeter.hosts.lab_image import debian_lab
from kvmeter.vm.guest import start_guest
from support import PATIENCE, assert_refused, guest_spec, kvmeter_as_typed, wait_for

SIGNATURE_MARK = b"~Module signature appended~\n"
# Neither can be undone, so each lab tries one. The first is what Secure Boot does.
DEMAND_SIGNATURES = {
    "amd": "cd /sys/kernel; mount -t securityfs none security; echo integrity >security/lockdown",
    "intel": "echo 1 >/sys/module/module/parameters/sig_enforce",
}


@pytest.fixture(scope="module")
def kernel():
    return debian_kernel("6.12")


def build(kernel, *options, **how):
    result = kvmeter_as_typed(
        "build", "--modules-for", kernel.release, "--format=json", *options, **how
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def built(kernel):
    return build(kernel)


@pytest.fixture(scope="module")
def package(built):
    return Path(built["paths"]["modules_package"])


def shell(lab, script):
    result = lab.run(["sh", "-ec", f"exec 2>&1; {script}"], seconds=PATIENCE)
    assert result.status == 0, result.stdout.decode()
    return result.stdout.decode()


def reload_kvm(lab):
    """As the manual says. Returns the files that were loaded."""
    vendor = f"kvm_{lab.info.kind}"
    output = shell(lab, f"modprobe -r {vendor} kvm; modprobe -v {vendor}")
    return [line.split()[1] for line in output.splitlines() if "/kvm" in line]


def assert_stock_runs_a_guest(lab):
    run = count(lab, guest_spec("counts", regions=True), seconds=PATIENCE)
    assert run.exit_code == 0, run.console
    marked = run.regions.complete[0].marked
    assert picked(marked, ["hypercalls", "io_exits"]) == {"hypercalls": 31, "io_exits": 37}
    assert {run.snapshot.vcpus[0].counter(name) for name in names.ALL} == {None}


def check_other_modules(lab):
    """kvmgt, which Debian built for the stock KVM, links to ours. The stock kvm-amd must not."""
    assert "kvmgt" in shell(lab, "modprobe kvmgt; ls /sys/module/kvm/holders; rmmod kvmgt")
    shell(lab, "rmmod kvm_amd")
    assert lab.run(["insmod", "/lib/kvm/stock/kvm-amd.ko"]).status != 0
    assert "kvm_amd: disagrees about version of symbol" in shell(lab, "dmesg")
    shell(lab, "modprobe kvm_amd")


@pytest.mark.parametrize("kind", ["amd", "intel"])
def test_stock_out_ours_in_and_back(stack, kernel, package, kind, tmp_path):
    # Bochs would take long over a second CPU, and over the graphics driver that kvmgt needs.
    more, cpus = (KVMGT, 2) if kind == "amd" else ((), 1)
    files = lab_files() | {"ours.deb": package, "bin/tiny-vmm": bpf_checks.tiny_vmm()}
    spec = replace(debian_lab(stack, kind, kernel), cpus=cpus, files=files)
    spec = as_debian_host(spec, kernel, tmp_path, more)
    modules, both = f"/lib/modules/{kernel.release}", ("kvm.ko", f"kvm-{kind}.ko")
    with boot_lab(spec, KvmChoice("stock")) as lab:
        assert shell(lab, "uname -r").strip() == kernel.release
        # BPF's checks share this boot. Python is slow to start in Bochs, so that gets only one.
        if kind == "amd":
            bpf_checks.check_the_design(lab)
            bpf_checks.check_the_exporter(lab)
        else:
            bpf_checks.check_the_reasons_alone(lab)
        with start_guest(lab, guest_spec("counts"), paused=True) as bystander:
            shell(lab, "dpkg --install /ours.deb")
            bystander.qmp.execute("cont")
            wait_for(bystander, "SUMMARY")
        assert shell(lab, "cat /sys/module/kvm/taint").strip() == ""

        assert reload_kvm(lab) == [f"{modules}/updates/kvmeter/{name}" for name in both]
        if kind == "amd":
            check_other_modules(lab)
        assert_events_exact(run_counts(lab, timing=True))
        assert "kvm" in shell(lab, "ls /sys/kernel/btf").split()
        if kind == "amd":
            bpf_checks.check_against_the_patches(lab)

        shell(lab, f"dpkg --remove kvmeter-modules-{kernel.release}; test ! -e {modules}/updates")
        assert "O" in shell(lab, "cat /sys/module/kvm/taint")
        assert reload_kvm(lab) == [f"{modules}/kernel/arch/x86/kvm/{name}" for name in both]
        assert_stock_runs_a_guest(lab)

        shell(lab, DEMAND_SIGNATURES[kind])
        assert "only signed modules" in shell(lab, "! dpkg --install /ours.deb")
        shell(lab, f"test ! -e {modules}/updates")


def test_the_changed_exports_are_listed(built):
    changed = built["modules"]["changed_symbols"]
    # The first reaches struct kvm_vcpu. The second takes two numbers and a module.
    assert "kvm_x86_vendor_init" in changed
    assert "kvm_init" not in changed


@pytest.mark.parametrize(
    ("twin", "revision", "accepted"), [("", "", True), ("-unsigned", "", True), ("", ".1", False)]
)
def test_dpkg_wants_exactly_that_kernel(kernel, package, tmp_path, twin, revision, accepted):
    image = {f"linux-image-{kernel.release}{twin}": kernel.version + revision}
    write_changed(tmp_path, {"var/lib/dpkg/status": installed(kmod="1", **image).encode()})
    scratch = (f"--root={tmp_path}", "--log=/dev/null", "--force-not-root,script-chrootless")
    path = f"{os.environ['PATH']}:{system_program('depmod').parent}"
    result = subprocess.run(
        ["dpkg", *scratch, "--install", package],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": path},
    )
    assert (result.returncode == 0) == accepted, result.stderr
    assert ("dependency problems" in result.stderr) != accepted
    assert (tmp_path / f"lib/modules/{kernel.release}/modules.dep").exists() == accepted


@pytest.mark.parametrize(
    ("header", "before", "moved"),
    [
        # Only this kernel's configuration has the field, so the labs' would let it pass.
        ("kvm_host.h", b"\tstruct kvm_vcpu_xen xen;", "kvm_vcpu.arch.xen"),
        ("kvm_page_track.h", b"\tstruct hlist_node node;", "kvm_page_track_notifier_node.node"),
    ],
)
def test_a_moved_field_is_refused(kernel, package, header, before, moved):
    headers = find_headers(kernel.release)
    source = matching_source(headers, None)
    patched, name = patched_for_headers(headers, source), f"arch/x86/include/asm/{header}"
    text = patched.get(name) or (source.tree / name).read_bytes()
    patched[name] = text.replace(before, b"\tu64 intruder;\n" + before)
    with pytest.raises(KvmeterError, match=f"the patches move {moved}"):
        build_modules_package(headers, source, patched)


def make_key(directory, name):
    key, certificate = directory / f"{name}.key", directory / f"{name}.crt"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-passout", "pass:secret"]
    outputs = ["-subj", f"/CN={name}", "-keyout", key, "-out", certificate]
    subprocess.run([*request, *outputs], check=True, capture_output=True)
    return key, certificate


def is_signed_by(module, certificate):
    """The kernel's format: the module, a detached signature, its length, and a mark."""
    image = module.read_bytes()
    if not image.endswith(SIGNATURE_MARK):
        return False
    image = image.removesuffix(SIGNATURE_MARK)
    (length,) = struct.unpack(">8xI", image[-12:])
    content = module.with_suffix(".content")
    content.write_bytes(image[: -12 - length])
    verify = ["openssl", "cms", "-verify", "-binary", "-inform", "DER", "-content", content]
    trust = ["-certfile", certificate, "-CAfile", certificate, "-purpose", "any"]
    signature = image[-12 - length : -12]
    return not subprocess.run([*verify, *trust], input=signature, capture_output=True).returncode


def test_signing(kernel, package, tmp_path):
    key, certificate = make_key(tmp_path, "ours")
    _, strangers = make_key(tmp_path, "other")
    unlocked = os.environ | {"KBUILD_SIGN_PIN": "secret"}
    command = ("build", "--modules-for", kernel.release, "--sign-key", key, "--sign-cert")
    assert_refused(kvmeter_as_typed(*command, certificate), key, "KBUILD_SIGN_PIN")
    assert_refused(kvmeter_as_typed(*command, strangers, env=unlocked), strangers)

    out = tmp_path / "out"
    signed = build(kernel, *command[3:], certificate, "--out", out, env=unlocked)
    assert signed["paths"]["modules_package"] == str(out / package.name)
    subprocess.run(["dpkg-deb", "--extract", out / package.name, tmp_path / "root"], check=True)
    modules = sorted((tmp_path / "root").rglob("*.ko"))
    assert [module.name for module in modules] == sorted(MODULES)
    assert all(is_signed_by(module, certificate) for module in modules)
    assert not is_signed_by(modules[0], strangers)
    assert b"preinst" not in subprocess.check_output(["dpkg-deb", "--info", out / package.name])
    # The unsigned package has the same name.
    assert_refused(kvmeter_as_typed(*command[:3], "--out", out), out / package.name, "exists")
