"""What differs on hosts other than this one, which are played by what they would report."""

import errno
import hashlib
import os
from pathlib import Path

import attrs
import pytest

import qsbx
import qsbx_images
from qsbx._images import debian, tools
from qsbx._machine import hardware
from qsbx._qemu import cgroups, command, probe
from tests.support import records

CPU = b"vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nflags\t\t: fpu vmx "
FIRST_FINGERPRINT = "97496595e9897a5f"  # Of that CPU, in a record that has no flags.


@pytest.fixture
async def saved_on(monkeypatch):
    """Return hardware as a KVM host with these flags records it. That host is then this one."""

    async def boot(flags):
        monkeypatch.setattr(probe, "_cpuinfo", lambda: CPU + flags)
        files = records.manifest().hardware.files()
        return await hardware.for_boot(accel="kvm", cpus=1, memory=1 << 30, files=files)

    monkeypatch.setattr(probe, "kvm_problem", lambda: None)
    return boot


async def test_memory_is_not_resumed_on_a_cpu_that_lacks_one_of_its_flags(saved_on):
    with_tsx, without = await saved_on(b"avx2 rtm"), await saved_on(b"avx2")
    assert with_tsx != without  # So each has a template of its own.
    assert "with rtm, which this one lacks" in await hardware.why_not_resumable(with_tsx)
    await saved_on(b"rtm avx2")
    assert await hardware.why_not_resumable(without) is None
    assert await saved_on(b"avx2 rtm hwp_epp constant_tsc pti") == with_tsx


async def test_memory_that_was_saved_with_no_flags_is_resumed_on_its_model(saved_on):
    old = attrs.evolve(await saved_on(b"avx2"), host_cpu=FIRST_FINGERPRINT)
    assert await hardware.why_not_resumable(old) is None
    assert "another model" in await hardware.why_not_resumable(attrs.evolve(old, host_cpu="0" * 16))


def test_an_arm_guest_needs_its_timers_frequency_and_features_but_bears_more(monkeypatch):
    def on(speed, features):
        text = f"BogoMIPS\t: {speed}\nFeatures\t: {features}\nCPU part\t: 0xd0c"
        monkeypatch.setattr(probe, "_cpuinfo", text.encode)
        return probe.host_cpu()

    saved = on(50, "fp sve")
    format_1 = hashlib.sha256(b"Features\t: fp sve\nCPU part\t: 0xd0c").hexdigest()[:16]
    assert probe.cpu_difference(format_1) is None
    on(50, "fp sve sve2")
    assert probe.cpu_difference(saved) is None
    on(50, "fp")
    assert "with sve" in probe.cpu_difference(saved)
    on(243, "fp sve")
    assert "another model" in probe.cpu_difference(saved)


@pytest.mark.parametrize(("accel", "version"), [("kvm", "host"), ("tcg", "3")])
def test_under_kvm_an_arm_guest_gets_the_hosts_interrupt_controller(accel, version):
    saved = records.manifest()
    arm = attrs.evolve(saved.hardware, arch="aarch64", machine_type="virt-7.2", accel=accel)
    fds = command.Descriptors(qmp=3, channel=4, bulk=6, console=5)
    argv = command.arguments(arm, fds, qemu=(7, 2), incoming=False)
    assert f"gic-version={version}" in argv[argv.index("-machine") + 1].split(",")


async def test_an_image_is_built_with_debians_keyring_as_the_runtime_is(tmp_path, monkeypatch):
    """Without gpg, as on Ubuntu, mmdebstrap cannot find that keyring by itself."""
    (program := tmp_path / "mmdebstrap").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    await debian.install(qsbx_images.RECIPES["base"], tmp_path / "out", print, unshare=True)
    assert f"--keyring={tools.KEYRING}" in (tmp_path / "out").read_text().splitlines()


@pytest.mark.parametrize(
    ("own", "is_delegated"),
    [
        ("/system.slice/qsbx.service/server", True),
        ("/user.slice/user-1000.slice/user@1000.service/tmux-spawn-5f0c.scope", False),
    ],
)
def test_the_scope_of_a_terminal_is_no_delegation(tmp_path, monkeypatch, own, is_delegated):
    parent = Path(f"{tmp_path}{own}").parent
    files = {
        "/proc/self/mountinfo": f"30 1 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw\n",
        "/proc/self/cgroup": f"0::{own}\n",
    }
    monkeypatch.setattr(cgroups, "_read", files.__getitem__)
    monkeypatch.setattr(cgroups, "_mount", cgroups._mount.__wrapped__)
    monkeypatch.setattr(os, "getxattr", lambda path, name: b"1" if path == parent else b"")
    assert cgroups.delegated() == (parent if is_delegated else None)


async def test_doctor_tries_the_move_into_a_cgroup(scratch, monkeypatch):
    (parent := scratch / "cgroup").mkdir()
    (parent / "cgroup.controllers").write_text("cpu memory pids\n")
    monkeypatch.setenv("QSBX_CGROUP", str(parent))
    write_text = Path.write_text

    async def verdict():
        return next(c for c in await qsbx.diagnose(scratch / "home") if c.name == "Confinement")

    def refusing_moves(path, text):  # As when the cgroup above both ends is another user's.
        if path.name == "cgroup.procs":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return write_text(path, text)

    assert "cgroup" in (await verdict()).detail.split(", ")
    monkeypatch.setattr(Path, "write_text", refusing_moves)
    assert (check := await verdict()).status == "error"
    assert "no process can be moved" in check.detail
