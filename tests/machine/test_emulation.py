"""Faults of QEMU's emulator that a guest is steered around."""

import platform

import pytest

from tests.support.guests import output

# Prints the flags after `popf; add rax, 0x12340000; cmpxchg16b [rdi]`.
FLAGS = """
import ctypes, mmap
code, data = mmap.mmap(-1, 4096, prot=7), mmap.mmap(-1, 4096)
code.write(bytes.fromhex("53 9c 9d be00003412 4801f0 480fc70f 9c 58 5b c3"))
data[0] = 0
address = lambda mapped: ctypes.addressof(ctypes.c_char.from_buffer(mapped))
function = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)(address(code))
print(max(function(address(data)) for _ in range(9)))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86-64's")
async def test_the_kernel_uses_cmpxchg16b_only_where_it_leaves_the_flags_whole(sb):
    spoils_flags = int(await output(sb, ["python3", "-c", FLAGS])) >> 16 == 0x1234
    assert ("cx16" not in (await output(sb, "cat /proc/cpuinfo")).split()) == spoils_flags
    assert "x86-64-v2 (supported" in await output(sb, "ld.so --help")  # Programs still have it.


# Each write has the kernel patch its scheduler, which the other CPU is running.
PATCHING = """
(while :; do /bin/true; done) >&- 2>&- & first=$!
(while :; do sleep 0.001; done) >&- 2>&- & second=$!
for i in $(seq 500); do
    echo 1 >/proc/sys/kernel/sched_schedstats
    echo 0 >/proc/sys/kernel/sched_schedstats
done
kill $first $second && nproc
"""


@pytest.mark.slow
async def test_a_kernel_can_patch_code_that_another_cpu_is_running(host):
    sb = await host.create(cpus=2, memory="512M")
    assert (await sb.run(PATCHING, user="root", check=True)).stdout == "2\n"
