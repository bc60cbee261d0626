"""What differs between the architectures that qsbx runs on. The guest's is the host's."""

import platform

import attrs

from .._model.errors import BootError
from .._model.records import EMULATED_CPU

_X86_64_V2 = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq,+rdrand"
# Without xsaveopt, the emulator refuses to turn xsave on, and the kernel hangs.
_X86_64_V3 = f"{_X86_64_V2},+xsave,+xsaveopt,+avx,+avx2,+bmi1,+bmi2,+f16c,+fma,+abm,+movbe"


@attrs.frozen(kw_only=True)
class Architecture:
    name: str
    debian: str
    package: str
    machine: str
    machine_options: dict[str, str]  # By accelerator. KVM has only the host's interrupt controller.
    console: str
    # Spelled out, since what `-cpu max` means changes with QEMU's version. Saved guests depend on
    # each to the letter.
    emulated_cpus: dict[str, str]
    named_cpu_options: str
    # What hides the virtualisation extensions from any CPU, and what adds them to the emulated one.
    without_nesting: str
    emulated_nesting: str | None


ARCHITECTURES = {
    "x86_64": Architecture(
        name="x86_64",
        debian="amd64",
        package="qemu-system-x86",
        machine="q35",
        machine_options=dict.fromkeys(
            ("kvm", "tcg"), "smm=off,vmport=off,sata=off,smbus=off,usb=off"
        ),
        console="ttyS0",
        emulated_cpus={"emulated": _X86_64_V2, EMULATED_CPU: _X86_64_V3},
        named_cpu_options=",enforce",
        without_nesting=",-svm,-vmx",
        emulated_nesting=",+svm,+npt,+vgif,+svme-addr-chk",
    ),
    "aarch64": Architecture(
        name="aarch64",
        debian="arm64",
        package="qemu-system-arm",
        machine="virt",
        machine_options={"kvm": "gic-version=host", "tcg": "gic-version=3"},
        console="ttyAMA0",
        emulated_cpus=dict.fromkeys(("emulated", EMULATED_CPU), "cortex-a72"),
        named_cpu_options="",
        without_nesting="",  # The machine has no EL2 unless it is asked for.
        emulated_nesting=None,
    ),
}


def native() -> Architecture:
    if platform.system() != "Linux" or platform.machine() not in ARCHITECTURES:
        raise BootError(
            f"qsbx runs on Linux on {' or '.join(ARCHITECTURES)}, "
            f"not on {platform.system()} on {platform.machine()}"
        )
    return ARCHITECTURES[platform.machine()]
