"""Times every public op beside PyTorch, and prints the worst gaps first.

Sizes and arguments are drawn from the seed, so a new seed gives cases that nobody has tuned to. A
ratio is PyTorch's time divided by refflow's. Cases that PyTorch refuses are left out.
"""

import argparse
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refflow.core.dispatch.op import OPS
from sweeping import calls
from sweeping.inputs import DTYPES, SIZES, Case

# These only look at metadata, return their input, or need arguments of a special form.
NOT_TIMED = r"^(Tensor\.)?(_(?!_getitem)|is_|has_|new_|.*_$|.*storage|.*pin|.*shar|numel|atleast_)"


class Result(NamedTuple):
    case: Case
    theirs: dict[str, Any]
    ours: dict[str, Any]

    @property
    def ratio(self) -> float:
        return float(self.theirs["seconds"] / self.ours["seconds"])


class Worker:
    """A process that times cases on one library. It is restarted if a case kills it."""

    def __init__(self, library: str, options: argparse.Namespace) -> None:
        clock = "process_time" if options.clock == "cpu" else "perf_counter"
        self.command = [
            sys.executable,
            "-m",
            "sweeping.worker",
            library,
            str(options.threads),
            clock,
        ]
        self.environment = os.environ | {"OMP_NUM_THREADS": str(options.threads)}
        self.process: Any = None

    def run(self, case: Case) -> Any:
        if self.process is None or self.process.poll() is not None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            folder = Path(__file__).parents[1]
            self.process = subprocess.Popen(self.command, cwd=folder, env=self.environment, **pipes)
        generic = calls.generic_arguments(OPS[case.op].signature)
        print(json.dumps([case, generic]), file=self.process.stdin, flush=True)
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        return {"error": f"the process ended with status {self.process.wait()}"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--sample", type=int, help="time this many cases instead of all")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--worst", type=int, default=40, help="how many cases to list")
    parser.add_argument("--json", type=Path, help="also write every result to this file")
    return parser.parse_args()


def has_call(op: str) -> bool:
    return bool(calls.recipe_for(op) or calls.generic_arguments(OPS[op].signature))


def all_cases(ops: Sequence[str], options: argparse.Namespace) -> list[Case]:
    choices = ops, options.dtypes, options.sizes, (True, False), (False, True), [options.seed]
    cases = [Case(*fields) for fields in itertools.product(*choices)]
    cases = [x for x in cases if not (x.has_backward and "int" in x.dtype)]
    random.Random(options.seed).shuffle(cases)
    return [x for x in cases if re.search(options.only, str(x))]


def measure(cases: Sequence[Case], options: argparse.Namespace) -> list[Result]:
    """Alternates between the libraries in blocks, so that one's idle threads have gone to sleep."""
    theirs, ours = Worker("torch", options), Worker("refflow", options)
    results: list[Result] = []
    for start in range(0, len(cases), 100):
        block = [(case, theirs.run(case)) for case in cases[start : start + 100]]
        results += [Result(x, found, ours.run(x)) for x, found in block if "error" not in found]
        if options.sample and len(results) >= options.sample:
            break
    return results[: options.sample]


def summary(name: str, results: Sequence[Result]) -> str:
    ratios = sorted(result.ratio for result in results)
    figures = statistics.geometric_mean(ratios), ratios[len(ratios) // 10], ratios[0]
    return f"{name:20}{len(ratios):7}" + "".join(f"{figure:12.2f}" for figure in figures)


def report(results: Sequence[Result], worst: int) -> None:
    timed = sorted((x for x in results if "error" not in x.ours), key=lambda x: x.ratio)
    print(f"\n{'The worst gaps':72}{'torch ms':>10}{'refflow ms':>12}{'ratio':>8}")
    for x in timed[:worst]:
        times = f"{x.theirs['seconds'] * 1e3:10.3f}{x.ours['seconds'] * 1e3:12.3f}"
        print(f"{x.case!s:72}{times}{x.ratio:8.2f}")
    # Differences of a few megabytes are within the noise of resident memory.
    hungry = [x for x in timed if x.ours.get("bytes", 0) > 2 * x.theirs.get("bytes", 0) + (8 << 20)]
    print(f"\n{len(hungry)} large cases need more than twice PyTorch's peak memory")
    for x in sorted(hungry, key=lambda x: x.theirs["bytes"] - x.ours["bytes"])[: worst // 4]:
        print(f"{x.case!s:72}{x.theirs['bytes'] >> 20:7} MB{x.ours['bytes'] >> 20:9} MB")
    for x in results:
        if "error" in x.ours:
            print(f"refflow fails on {x.case}: {x.ours['error']}")
    groups = {size: [x for x in timed if x.case.size == size] for size in SIZES}
    groups["everyday and large"] = sized = [x for x in timed if x.case.size != "tiny"]
    groups |= {f"  {dtype}": [x for x in sized if x.case.dtype == dtype] for dtype in DTYPES}
    print(f"\n{'':20}{'cases':>7}{'geomean':>12}{'tenth pct.':>12}{'worst':>12}")
    print(*[summary(name, group) for name, group in groups.items() if group], sep="\n")


def main() -> None:
    options = parse()
    ops = [op for op in OPS if not re.match(NOT_TIMED, op) and not OPS[op].is_attribute]
    covered = list(filter(has_call, ops))
    print(f"Seed {options.seed}, {options.threads} threads, {options.clock} time.")
    print(f"{len(covered)} of {len(ops)} ops have a call in `sweeping/calls.py`.")
    results = measure(all_cases(covered, options), options)
    if options.json:
        options.json.write_text(json.dumps(results))
    report(results, options.worst)
