"""Runs pytest in several processes, and replaces each one whose CUDA context has broken.

After an illegal access, a real driver fails every later call in that process. So the workers claim
one test at a time, by making a file for its outcome, and a worker leaves when its GPU has gone.
Exit status 1: a test failed, crashed or was not reached, or none passed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

TEST_NAMES = "names.json"
PYTEST_OPTIONS = ("--tb=short", "-p", "no:cacheprovider")


class Worker:
    """The pytest plugin of one process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reports: list[Any] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)

    def pytest_runtestloop(self, session: Any) -> bool | None:
        if session.testsfailed:  # in collection, which pytest then reports
            return None
        with suppress(FileExistsError), open(self.folder / TEST_NAMES, "x") as file:
            json.dump([item.nodeid for item in session.items], file)
        for number, item in enumerate(session.items):
            try:
                (claim := self.folder / str(number)).touch(exist_ok=False)
            except FileExistsError:
                continue
            self.reports = []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            outcome, text = self._outcome()
            claim.write_text(json.dumps([outcome, text]))
            if outcome == "failed" and not has_working_gpu():
                break
        return True

    def _outcome(self) -> tuple[str, str]:
        if failed := [each for each in self.reports if each.failed]:
            return "failed", failed[0].longreprtext
        if skipped := [each for each in self.reports if each.skipped]:
            return "skipped", str(getattr(skipped[0], "wasxfail", None) or skipped[0].longrepr[2])
        return "passed", ""


def has_working_gpu() -> bool:
    import refflow

    try:
        refflow.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def supervise(folder: Path, jobs: int, arguments: list[str]) -> None:
    """Returns when every test has been claimed, or when a worker has ended without any progress."""

    def start() -> tuple[subprocess.Popen[bytes], int]:
        command = [sys.executable, __file__, "--worker", str(folder), "--", *arguments]
        with open(folder / "output", "a") as output:
            process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        return process, claimed()

    def claimed() -> int:
        return sum(path.name.isdecimal() for path in folder.iterdir())

    workers = [start() for _ in range(jobs)]
    try:
        while workers:
            time.sleep(0.1)
            for worker in [each for each in workers if each[0].poll() is not None]:
                workers.remove(worker)
                if worker[1] < claimed() < len(names_in(folder)):
                    workers.append(start())
    finally:
        for process, _ in workers:
            process.kill()
            process.wait()


def names_in(folder: Path) -> list[str]:
    path = folder / TEST_NAMES
    return json.loads(path.read_text() or "[]") if path.exists() else []


def summarise(folder: Path) -> bool:
    """Prints every failure and the totals. Returns whether all is well."""
    totals, skips, unreached = Counter[str](), Counter[str](), Counter[str]()
    for number, name in enumerate(names := names_in(folder)):
        outcome, text = "not reached", ""
        if (claim := folder / str(number)).exists():
            outcome, text = json.loads(claim.read_text() or '["crashed or stopped", ""]')
        totals[outcome] += 1
        if outcome == "skipped":
            skips[text] += 1
        elif outcome == "not reached":
            unreached[name.partition("[")[0]] += 1
        elif outcome in ("failed", "crashed or stopped"):
            print(f"{outcome.upper()} {name}\n{text}\n")
    output = (folder / "output").read_text(errors="replace")
    if not names:
        print(output)
    elif (crash := output.find("Fatal Python error")) >= 0:
        print(output[crash:])
    for reason, count in skips.most_common():
        print(f"{count} x {reason}")
    for name, count in unreached.items():
        print(f"Not reached: {count} x {name}")
    print(", ".join(f"{count} {outcome}" for outcome, count in totals.items()) or "no test ran")
    return totals["passed"] > 0 and totals.keys() <= {"passed", "skipped"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs="+", help="for pytest, after --")
    options = parser.parse_args()
    if options.worker:
        import pytest

        quiet = ["-qq", "--no-summary"] if names_in(options.worker) else ["-qq"]
        return pytest.main([*quiet, *PYTEST_OPTIONS, *options.arguments], [Worker(options.worker)])
    with tempfile.TemporaryDirectory() as folder:
        with suppress(KeyboardInterrupt):
            supervise(Path(folder), options.jobs, options.arguments)
        return int(not summarise(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
