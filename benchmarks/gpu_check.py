"""Tests refflow on a GPU, races it against PyTorch there, and writes one report.

It installs nothing and needs no C compiler: refflow runs from this copy of the tree. Every stage is
stopped when its share of the time is up, and the report says so. The report is printed as it grows.
Exit status 1: a stage failed or did not finish. 2: the check cannot run.
"""

import argparse
import json
import os
import re
import shlex
import shutil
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
NEEDED = ("numpy", "scipy", "ml_dtypes", "opt_einsum", "typer", "rich", "pytest", "torch", "cuda")
STOPPED = "STOPPED: out of time"
GRACE = 5  # seconds for a stage to stop by itself
TESTS = "tests/cuda_backend"
# These have the kernels that share memory among threads or blocks, or that copy asynchronously.
SANITIZED = [f"{TESTS}/kernels/test_{name}.py" for name in ("fused", "attention", "products")]
WORKLOADS = {
    "eager": "^gpu/(?!.*compiled)|overhead/add16$",
    "compiled": "^gpu/.*compiled",
    "backend": "^gpu/(resnet50_train_b16|add_broadcast)_float32$|overhead/add16$",
}
DESCRIBE = """
import refflow, torch
from refflow._cuda import libraries
from refflow._cuda.runtime import compiler
refflow.set_backend("cuda")
print(refflow.cuda.get_device_properties())
print("refflow", refflow.__version__, "and torch", torch.__version__)
print("NVRTC {}.{}".format(*compiler.version()))
for library in libraries():
    print(f"{library.title}: {library.describe()}")
"""


class Stage(NamedTuple):
    title: str
    share: float  # of the time
    arguments: list[str]  # for Python; `{budget}` is half of its seconds, and `{json}` a file
    wrapper: tuple[str, ...] = ()  # a command that runs Python


def stages(jobs: int, peer_device: str, workloads: str | None) -> list[Stage]:
    """Returns the stages. Those that no stand-in can replace come first."""
    tests = ["benchmarks/gpu_tests.py", "--jobs", str(jobs), "--"]
    # The acceptance tests run once for each CPU backend, and `fast` would need the C extension.
    rest = ["-k", "not [fast", f"--ignore={TESTS}/libraries", "tests/acceptance/test_cuda.py"]
    check = ["-m", "refflow", "check", "--quick", "--jobs", str(jobs)]
    check += ["--budget", "{budget}", "--json", "{json}"]

    def sanitized(tool: str) -> Stage:
        options = "--tool", tool, "--target-processes", "all", "--error-exitcode", "1"
        return Stage(f"Sanitizer, {tool}", 1, [*tests, *SANITIZED], ("compute-sanitizer", *options))

    def race(title: str, share: float, option: str) -> Stage:
        common = ["benchmarks/race", "--quick", "--verbose", "--peer-device", peer_device]
        chosen = workloads or WORKLOADS[title]
        return Stage(f"Speed, {title}", share, [*common, "--only", chosen, option, "cuda"])

    return [
        Stage("Libraries", 2, [*tests, f"{TESTS}/libraries/test_on_gpu.py"]),
        sanitized("memcheck"),
        sanitized("racecheck"),
        race("eager", 7, "--device"),
        race("compiled", 4, "--device"),
        race("backend", 1, "--backend"),
        Stage("Tests", 2, [*tests, TESTS, *rest]),
        Stage("Oracle", 2, [*check, "cuda"]),
    ]


def run(arguments: list[str], seconds: float, wrapper: tuple[str, ...] = ()) -> tuple[str, str]:
    """Returns how Python with these arguments ended, and what it printed."""
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": search, "PYTHONUNBUFFERED": "1"}
    if wrapper:  # A sanitizer knows the bounds of an allocation, but not those of a cached block.
        settings["REFFLOW_CUDA_NO_CACHING"] = "1"
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [*wrapper, sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = STOPPED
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


def unjudged_ops(path: Path) -> list[str]:
    """The ops of which the oracle had no time to judge a single case."""
    report = json.loads(path.read_text())
    cut = [op for op, count in report["skipped"].items() if count and not report["judged"].get(op)]
    return sorted([*report["unreached"], *cut])


def unraced(listing: str, output: str) -> list[str]:
    """Returns the workloads of `race --list` that have no row in the race's output."""
    rows = {line.split()[0] for line in output.splitlines() if line.strip()}
    return [name for name in listing.split() if name not in rows]


def run_stage(stage: Stage, seconds: float, folder: Path) -> tuple[str, str]:
    """The verdict, and the stage's section of the report."""
    if stage.wrapper and not shutil.which(stage.wrapper[0]):
        verdict = f"NOT RUN: {stage.wrapper[0]} is not on the PATH"
        return verdict, f"## {stage.title}\n\n{verdict}"
    findings = folder / f"gpu-check-{stage.title.lower().replace(', ', '-')}.json"
    findings.unlink(missing_ok=True)
    blanks = {"{budget}": f"{seconds / 2:.1f}", "{json}": str(findings)}
    arguments = [blanks.get(each, each) for each in stage.arguments]
    verdict, output = run(arguments, seconds, stage.wrapper)
    if verdict == STOPPED and stage.title.startswith("Speed"):
        output += f"Not reached: {', '.join(unraced(run([*arguments, '--list'], 30)[1], output))}"
    if findings.exists() and (ops := unjudged_ops(findings)):
        output += f"Never judged: {', '.join(ops)}"
        verdict = "INCOMPLETE" if verdict == "passed" else verdict
        verdict += f", with {len(ops)} ops never judged"
    command = shlex.join([*stage.wrapper, "python", *arguments])
    return verdict, f"## {stage.title}\n\n`{command}`\n\n{quoted(output)}"


def quoted(text: str) -> str:
    return f"```\n{text.strip()}\n```"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9, help="in all (default: 9)")
    parser.add_argument("--only", metavar="PATTERN", default="", help="searched in stages' titles")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    parser.add_argument("--workloads", metavar="PATTERN", help="to race, as for benchmarks/race")
    parser.add_argument("--peer-device", default="cuda", choices=["cpu", "cuda"], help="torch's")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    every = stages(min(8, len(os.sched_getaffinity(0))), options.peer_device, options.workloads)
    chosen = [stage for stage in every if re.search(options.only, stage.title, re.IGNORECASE)]
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(stage.title for stage in every)}")
    if missing := [name for name in NEEDED if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to one with them")
    verdict, machine = run(["-c", DESCRIBE], 120)
    if verdict != "passed":
        parser.error(f"the GPU cannot be used:\n{machine.strip() or 'it did not answer'}")

    path = options.report.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    summary, passed = ["| Stage | Result | Seconds |", "|---|---|---|"], True
    with open(path, "w") as report:

        def add(section: str) -> None:
            for file in (report, sys.stdout):
                print(section, end="\n\n", file=file, flush=True)

        add(f"# GPU check\n\n{quoted(machine)}")
        for at, stage in enumerate(chosen):  # what a stage does not use goes to the later ones
            start = time.monotonic()
            share = stage.share / sum(each.share for each in chosen[at:])
            verdict, section = run_stage(stage, max(1, deadline - start) * share, path.parent)
            passed = passed and verdict == "passed"
            summary.append(f"| {stage.title} | {verdict} | {time.monotonic() - start:.0f} |")
            add(section)
        add("\n".join(["## Summary", "", *summary]))
    print(f"The report is also in {path}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
