"""`make bench`: measure every target, and print the table of docs/performance.md."""

import json
import subprocess
import sys
from pathlib import Path

from qsbx_bench.display import number
from qsbx_bench.scenarios import SCENARIOS
from qsbx_bench.settings import Settings
from qsbx_bench.targets import NOT_MEASURED, table

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".cache/bench"
FIRST_RELEASE = "191acbe"
PEER = "quick-sandbox[alpine]==0.13.0"

# `scale` is left out, since it needs 100 GiB. A percentile needs many samples.
_TARGETED = {each.scenario for each in table(Settings())} - {"scale", "migrate"}
RUNS = {"most": ["-n7", *(s for s in SCENARIOS if s in _TARGETED)], "moves": ["-n50", "migrate"]}


def environment(name: str, requirement: str) -> Path:
    """Return the Python of an environment that has `requirement`."""
    python = CACHE / name / "bin/python"
    if not (mark := CACHE / name / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", CACHE / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", requirement], check=True)
        mark.touch()
    return python


def line_for(target: dict) -> str:
    unit = "" if target["unit"] == "times" else f" {target['unit']}"
    sides = [f"{number(side['median'])} {side['unit']}" for side in target["measurements"]]
    cells = (
        target["name"],
        f"{target['relation']} {target['limit']:g}{unit}",
        number(target["figure"]),
        "; ".join(sides) if len(sides) > 1 else "",
        target["verdict"],
    )
    return f"| {' | '.join(cells)} |"


def main() -> int:
    peer = environment("peer", PEER)
    baseline = environment("baseline", f"git+{ROOT.resolve().as_uri()}@{FIRST_RELEASE}")
    status, targets = 0, []
    for name, arguments in RUNS.items():
        output = CACHE / f"{name}.json"
        output.unlink(missing_ok=True)
        others = ["--peer", peer, "--baseline", baseline]
        argv = [sys.executable, "-m", "qsbx", "bench", "-o", output, *others, *arguments]
        status |= subprocess.call(argv)
        targets += json.loads(output.read_text())["targets"]
    print("\n| Target | Wanted | Measured | From | |\n|---|---|--:|---|---|")
    print(*(line_for(each) for each in targets if each["verdict"] != NOT_MEASURED), sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
