"""Tests refflow on a GPU, races it against PyTorch there, and writes one report.

It installs nothing and needs no C compiler: refflow runs from this clone. Every stage is stopped
when its share of the time is up, and the report says so. Exit status 1: a stage failed or was
stopped. 2: the check cannot run.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("numpy", "scipy", "ml_dtypes", "typer", "rich", "pytest", "torch", "cuda")
GRACE = 3  # seconds for a stage to stop by itself
LINES_KEPT = 200  # of each stage's output
WORKLOADS = (
    "ops/(add_broadcast|softmax|layer_norm|matmul|conv3x3|attention)",
    "overhead/add16$",
    "models/(resnet50_train|mlp_train)",
)
DESCRIBE = """
import refflow, torch
refflow.set_backend("cuda")
print(refflow.cuda.get_device_properties())
print("refflow", refflow.__version__, "and torch", torch.__version__)
"""


class Stage(NamedTuple):
    title: str
    share: float  # of the time
    arguments: list[str]  # for Python; `{budget}` is most of the stage's seconds


def stages(jobs: int) -> list[Stage]:
    check = ["-m", "refflow", "check", "--quick", "--budget", "{budget}", "--jobs", str(jobs)]
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    tests += ["-n", str(jobs)] if find_spec("xdist") else []
    race = ["benchmarks/race", "--quick", "--peer-device", "cuda"]
    race += [argument for pattern in WORKLOADS for argument in ("--only", pattern)]
    return [
        Stage("Tests", 2, [*tests, "tests/cuda_backend", "tests/acceptance/test_cuda.py"]),
        Stage("Oracle, backend", 1, [*check, "cuda"]),
        Stage("Oracle, device", 1, [*check, "refflow", "--device", "cuda:0"]),
        Stage("Speed, device", 3, [*race, "--device", "cuda"]),
        Stage("Speed, backend", 3, [*race, "--backend", "cuda"]),
    ]


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    """How Python with these arguments ended, and what it printed."""
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "STOPPED: out of time"
        finally:
            stop(process)
        output.seek(0)
        return verdict, output.read()


def stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt comes first, at which each stage ends its workers and says how far it got."""
    for number in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(GRACE)


def quoted(text: str) -> str:
    lines = text.strip().splitlines()
    if len(lines) > LINES_KEPT:
        half = LINES_KEPT // 2
        lines[half:-half] = [f"... {len(lines) - LINES_KEPT} lines are left out ..."]
    return "\n".join(["```", *lines, "```"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9, help="in all (default: 9)")
    parser.add_argument("--only", metavar="PATTERN", default="", help="searched in stages' titles")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    every = stages(jobs=min(8, os.cpu_count() or 1))
    chosen = [stage for stage in every if re.search(options.only, stage.title, re.IGNORECASE)]
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(stage.title for stage in every)}")
    if missing := [name for name in NEEDED if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to one with them")
    verdict, machine = run(["-c", DESCRIBE], 120)
    if verdict != "passed":
        parser.error(machine.strip().rpartition("\n")[2] or "the GPU did not answer")

    summary, details = ["| Stage | Result | Seconds |", "|---|---|---|"], []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    passed = True
    for at, stage in enumerate(chosen):  # what a stage does not use goes to the later ones
        start = time.monotonic()
        seconds = max(1, deadline - start) * stage.share / sum(each.share for each in chosen[at:])
        arguments = [each.replace("{budget}", f"{0.5 * seconds:.1f}") for each in stage.arguments]
        verdict, output = run(arguments, seconds)
        passed = passed and verdict == "passed"
        summary.append(f"| {stage.title} | {verdict} | {time.monotonic() - start:.0f} |")
        details += [f"## {stage.title}", f"`python {' '.join(arguments)}`", quoted(output)]
        print(summary[-1], flush=True)
        parts = ["# GPU check", quoted(machine), "\n".join(summary), *details]
        options.report.write_text("\n\n".join(parts) + "\n")
    print(f"The report is in {options.report}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
