"""`make test-kvm`: the tests of the lifecycle, forks and migration, with every guest under KVM.

Where KVM cannot be used, this runs itself again in an emulated sandbox that has nesting.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import trio

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from qsbx._qemu import probe  # noqa: E402
from tests.support import nesting  # noqa: E402

FOLDERS = ["tests/kvm", "tests/machine", "tests/host", "tests/migration"]

# One test for each path that differs under KVM. Emulation leaves time for no more.
SHORT_SET = {
    "kvm/test_kvm.py": ["test_guests_run_under_kvm[embedded]"],
    "kvm/strictness.py": ["test_a_strict_host_holds_each_qemu_in_a_cgroup_until_it_ends"],
    "machine/test_sleep.py": [
        "test_a_command_runs_in_a_real_vm_as_the_default_user[embedded]",
        "test_the_options_shape_the_guest[embedded]",
        "test_qemu_is_confined_and_has_no_network_card_or_environment[embedded]",
        "test_sleep_leaves_no_process_and_any_use_wakes_it_intact[embedded]",
        "test_the_clock_is_right_first_thing_after_a_rest[embedded-sleep-20]",
        "test_the_clock_is_right_first_thing_after_a_rest[embedded-pause-20]",
        "test_each_clone_has_its_own_randomness_and_identity[embedded]",
        "test_pause_keeps_the_process_and_stops_its_cpu[embedded]",
        "test_stop_keeps_only_the_disk_with_its_unsynced_writes[embedded]",
    ],
    "machine/test_checkpoints.py": [
        "test_restore_rolls_back_memory_and_disk_together_as_often_as_asked[embedded-wake]",
        "test_forks_are_independent_with_processes_running_and_identities_of_their_own[embedded]",
    ],
    "machine/test_memory.py": [
        "test_freed_memory_goes_back_to_the_host_and_leaves_the_base_whole[embedded]"
    ],
    "machine/test_nesting.py": ["test_a_guest_sees_no_extension_by_default[embedded]"],
    "host/test_ownership.py": [
        "test_a_command_outlives_the_owner_that_started_it[embedded-killed]"
    ],
    "migration/test_moving.py": ["test_a_guest_moves_with_its_processes_and_unsynced_writes"],
}


def pytest_arguments(word: str | None, *, emulated: bool) -> list[str]:
    if not emulated:
        workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
        return [*workers, *FOLDERS, *(["-k", word] if word else [])]
    short = [f"tests/{file}::{name}" for file, names in SHORT_SET.items() for name in names]
    return [
        "-v",
        "--durations=0",
        "--durations-min=5",
        "--timeout=1200",
        *([*FOLDERS, "-k", word] if word else short),
    ]


def run_here(arguments: list[str]) -> int:
    env = {**os.environ, "QSBX_TEST_ACCEL": "kvm"}
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], cwd=ROOT, env=env)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", metavar="WORD", help="select tests, as pytest does")
    parser.add_argument("--emulated", action="store_true", help="this is the nested sandbox")
    args = parser.parse_args()
    if (problem := probe.kvm_problem()) is None:
        return run_here(pytest_arguments(args.k, emulated=args.emulated))
    if args.emulated:
        sys.exit(f"KVM cannot be used in the nested sandbox: {problem[0]}")
    print(f"Here {problem[0]}, so the tests run in a sandbox with an emulated one.", flush=True)
    again = ["python3", "scripts/kvm_tests.py", "--emulated", *([f"-k={args.k}"] if args.k else [])]
    return trio.run(nesting.run, again)


if __name__ == "__main__":
    sys.exit(main())
