"""What this host offers: which QEMU, whether KVM, which CPU, and how much memory."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import attrs
import trio

from .. import _notices
from .._model.errors import BootError, EmulationWarning
from . import architectures, cgroups, command

MIN_VERSION = (7, 2)
KVM_DEVICE = "/dev/kvm"
KERNEL_MODULES = Path("/sys/module")
_PROBE_SECONDS = 20
# Linux lists these too, but they are about power, counters or its own settings, and no guest's
# program can come to need them. They differ between kernels and with the firmware's settings.
_NOT_INSTRUCTIONS = re.compile(
    r"hwp\w*|\w*_tsc\w*|tsc_known_freq|tsc_reliable|cpuid\w*|aperfmperf|arch_perfmon|pebs|bts|rapl"
    r"|dtherm|ida|pln|pts|epb|est|tm2?|cpb|hw_pstate|cppc|hfi|ht|smx|intel_p\w+|amd_ppin|cqm\w*"
    r"|cat_l\d|cdp_l\d|mba|rdt_a|pti|kaiser|retpoline\w*|rsb_ctxsw|\w*_enhanced|invpcid_single"
    r"|eagerfpu|x?topology|rep_good|nopl|split_lock_detect|user_shstk|hypervisor|evtstrm"
)


@attrs.frozen(kw_only=True)
class Binary:
    """A QEMU. `machine_type` is the newest of its versioned `machine_types` that suits us."""

    path: str
    version: str
    release: tuple[int, int]
    machine_type: str
    machine_types: frozenset[str]


_probed: dict[tuple[str, int], Binary] = {}
_V2 = {"cx16", "lahf_lm", "popcnt", "ssse3", "sse4_1", "sse4_2"}
_V3 = _V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
_usable_cpus: set[tuple[Binary, str, str]] = set()


def locate() -> str:
    """Return the path of the QEMU to run: $QSBX_QEMU, or else the one on the PATH."""
    arch = architectures.native()
    chosen = os.environ.get("QSBX_QEMU")
    path = shutil.which(chosen or f"qemu-system-{arch.name}")
    if path is None and chosen:
        raise BootError(
            f"QSBX_QEMU names {chosen}, which is not a program", hint="correct it, or unset it"
        )
    if path is None:
        raise BootError(
            f"QEMU is not installed: qemu-system-{arch.name} is not on the PATH",
            hint=f"sudo apt-get install {arch.package}",
        )
    return os.path.abspath(path)


async def find() -> Binary:
    """Return the QEMU to run, or raise BootError if there is none that is new enough."""
    path = locate()
    key = (path, os.stat(path).st_mtime_ns)
    if key not in _probed:
        _probed[key] = _parse(
            path, await _output_of(path, "-version"), await _output_of(path, "-M", "help")
        )
    return _probed[key]


async def _output_of(path: str, *args: str) -> str:
    try:
        with trio.fail_after(_PROBE_SECONDS):
            done = await trio.run_process(
                [path, *args], capture_stdout=True, stderr=subprocess.STDOUT, check=False
            )
    except (OSError, trio.TooSlowError) as error:
        raise BootError(f"cannot run {path}: {error!r}", hint="run `qsbx doctor`") from None
    text = done.stdout.decode(errors="replace")
    if done.returncode:
        raise BootError(
            f"{path} exited with status {done.returncode}",
            stderr=text[-2000:],
            hint="run `qsbx doctor`",
        )
    return text


def _parse(path: str, version_text: str, machines: str) -> Binary:
    arch = architectures.native()
    version = re.search(r"version ((\d+)\.(\d+)\S*)", version_text)
    newest = re.search(rf"^{arch.machine} .*\(alias of (\S+)\)", machines, re.MULTILINE)
    if version is None or newest is None:
        raise BootError(
            f"{path} is not a QEMU for {arch.name}", hint=f"sudo apt-get install {arch.package}"
        )
    if (release := (int(version[2]), int(version[3]))) < MIN_VERSION:
        raise BootError(
            f"{path} is QEMU {version[1]}, and qsbx needs {'.'.join(map(str, MIN_VERSION))}",
            hint="install a newer one, and name it in QSBX_QEMU if it is not on the PATH",
        )
    types = frozenset(re.findall(r"^(\S+)  ", machines, re.MULTILINE))
    return Binary(
        path=path, version=version[1], release=release, machine_type=newest[1], machine_types=types
    )


async def cpu_problem(model: str, accel: str) -> str | None:
    """Return why this host cannot give a guest the named CPU, or None if it can."""
    binary, arch = await find(), architectures.native()
    if (key := (binary, model, accel)) not in _usable_cpus:
        machine = ["-nodefaults", "-no-user-config", "-display", "none", "-M", binary.machine_type]
        argv = [binary.path, *machine, "-accel", accel, "-cpu", command.cpu(arch, model), "-S"]
        done = await trio.run_process(
            [*argv, "-monitor", "stdio"],
            stdin=b"quit\n",
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        if done.returncode:
            stderr = done.stderr.decode(errors="replace")
            lacking = re.findall(r"requested feature: \S*\.([\w-]+)", stderr)
            why = (
                f"it lacks {', '.join(lacking)}" if lacking else stderr.strip().rpartition(": ")[2]
            )
            return f"this host cannot offer the CPU model {model}: {why}"
        _usable_cpus.add(key)
    return None


def kvm_problem() -> tuple[str, str] | None:
    """Return why KVM cannot be used and the fix, or None if it can."""
    enable = "turn on virtualisation in the firmware, or nested virtualisation in a VM"
    # A software KVM, such as PVM, offers /dev/kvm too, but boots only kernels built for it.
    if architectures.native().name == "x86_64" and not re.search(rb"\b(vmx|svm)\b", _cpuinfo()):
        return "the CPU offers no hardware virtualisation for KVM", enable
    try:
        os.close(os.open(KVM_DEVICE, os.O_RDWR))
    except PermissionError:
        return "/dev/kvm cannot be opened", 'sudo usermod -aG kvm "$USER", then log in again'
    except OSError:
        return "there is no /dev/kvm", f"{enable}; give a container --device /dev/kvm"
    return None


def nesting_problem(accel: str) -> tuple[str, str] | None:
    """Return why a guest cannot run KVM itself and the fix, or None if it can."""
    if (arch := architectures.native()).emulated_nesting is None:
        return f"qsbx has no nested virtualisation on {arch.name}", "leave `nested` out"
    if accel == "tcg":
        return None
    module = "kvm_intel" if re.search(rb"\bvmx\b", _cpuinfo()) else "kvm_amd"
    with contextlib.suppress(OSError):
        if (KERNEL_MODULES / module / "parameters/nested").read_text().strip() in ("Y", "1"):
            return None
    fix = f"with no VM running: sudo modprobe -r {module} && sudo modprobe {module} nested=1"
    return "this host's KVM has nested virtualisation off", fix


def choose_accel(wanted: str) -> str:
    """Return "kvm" or "tcg" for "auto", "kvm" or "tcg"."""
    if wanted == "tcg":
        return "tcg"
    if (problem := kvm_problem()) is None:
        return "kvm"
    if wanted == "kvm":
        raise BootError(f"KVM is required, but {problem[0]}", hint=problem[1])
    message = f"{problem[0]}, so guests are emulated: that is slow, and not a security boundary"
    _notices.warn(EmulationWarning(message))
    return "tcg"


def memory() -> tuple[int, int]:
    """Return how much memory there is for this process and its QEMUs, and how much is available."""
    with open("/proc/meminfo") as file:
        sizes = {name: int(n) << 10 for name, n in re.findall(r"(\w+): +(\d+) kB", file.read())}
    whole = (sizes["MemTotal"], sizes["MemAvailable"] + sizes["SwapFree"])
    return min([whole, *cgroups.memory_limits()], key=lambda each: each[1])


def owned_memory(pid: int) -> int:
    """Return the memory that would be freed if a process ended."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        return sum(int(n) << 10 for n in re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", file.read()))
    return 0


def host_cpu() -> str:
    """Return a digest of this CPU's model, and its flags: what a KVM guest comes to depend on."""
    listed = b" ".join(re.findall(rb"(?m)^(?:flags|Features)\s*:(.*)", _cpuinfo())).decode().split()
    flags = sorted(flag for flag in listed if not _NOT_INSTRUCTIONS.fullmatch(flag))
    # On aarch64, BogoMIPS is the timer's frequency, which a guest reads only as it boots.
    return " ".join([_model_digest(b"BogoMIPS"), *flags])


def _model_digest(extra: bytes) -> str:
    wanted = (b"vendor_id", b"cpu family", b"model\t", b"CPU implementer", b"CPU part", extra)
    lines = [line for line in _cpuinfo().splitlines() if line.startswith(wanted)]
    return hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]


def x86_level(accel: str) -> int:
    """Return the N of the x86-64-vN that a guest can run, up to the emulator's."""
    flags = set(host_cpu().split(" "))
    return 3 if accel == "tcg" or flags >= _V3 else 2 if flags >= _V2 else 1


def cpu_difference(saved_on: str) -> str | None:
    """Return why a guest that ran on the CPU `saved_on` cannot go on here, or None if it can."""
    (model, *needed), (own_model, *offered) = saved_on.split(" "), host_cpu().split(" ")
    if model not in (own_model, _model_digest(b"Features")):  # The second is format 1's.
        return "it was saved on another model of CPU"
    if lacking := sorted(set(needed) - set(offered)):
        return f"it was saved on a CPU with {', '.join(lacking[:20])}, which this one lacks"
    return None


@functools.cache
def _cpuinfo() -> bytes:
    with open("/proc/cpuinfo", "rb") as file:
        return file.read(1 << 16).split(b"\n\n")[0]
