"""Edit a project here, test it in a sandbox, and get back what the tests write."""

import tempfile
from pathlib import Path

import trio

import qsbx

TEST = """
import unittest

from prices import total


class Totals(unittest.TestCase):
    def test_tax_is_added(self):
        self.assertEqual(total(100, tax=20), 120)
"""
ATTEMPTS = ["net - tax", "net * tax", "net + tax"]  # A model would write these.


async def main(project):
    (project / ".gitignore").write_text("__pycache__/\n")
    (project / "test_prices.py").write_text(TEST)
    async with qsbx.open_sandbox() as sb, sb.sync(project, "project", write_back=True) as sync:
        for attempt in ATTEMPTS:
            (project / "prices.py").write_text(f"def total(net, tax):\n    return {attempt}\n")
            await sync.flush()
            result = await sb.run("python3 -B -m unittest 2>report.txt", cwd="project")
            print(attempt, "passes" if result.ok else "fails")
            if result.ok:
                break
    print("the report ends:", (project / "report.txt").read_text().split()[-1])


with tempfile.TemporaryDirectory() as folder:
    trio.run(main, Path(folder))
