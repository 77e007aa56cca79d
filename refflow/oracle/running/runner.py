"""Runs a whole check: schedules the ops, and merges their reports."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from refflow.core import random
from refflow.oracle.case import Case
from refflow.oracle.cases import checked_cases, public_ops, select
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.reports.baseline import Baseline
from refflow.oracle.reports.report import Report
from refflow.oracle.running.checker import Settings, Task
from refflow.oracle.running.jobs import Jobs, OneJob

TIMEOUT = 20.0  # The seconds that one case may take.
_TIMEOUT_WITH_COMPILER = 300.0  # Inductor's first case also compiles its C++ headers.

_OPS_PER_JOB = 8  # Fewer ops are not worth loading the target again.


def check(
    target: str,
    only: Sequence[str] = ("*",),
    *,
    seed: int = 0,
    timeout: float | None = None,
    in_process: bool = False,
    strict: bool = False,
    keep: Callable[[Case], bool] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    cases: Iterable[Case] | None = None,
    quick: bool = False,
    budget: float | None = None,
    jobs: int = 1,
    device: str | None = None,
    python: str | None = None,
    baseline: Baseline | None = None,
) -> Report:
    """Judges a target on the ops that match a glob in `only`, or raises `CannotCheckError`.

    - `in_process`: runs the target in this process. The check starts at once, but a crash ends
      it and a hang has no timeout.
    - `strict`: strides, aliasing, version counters and exception classes count too.
    - `keep`: a predicate that selects the cases to run.
    - `progress`: is called before each op with its name, its position and the number of ops.
    - `cases`: the cases to judge in place of the generated ones. Each names its `op`.
    - `quick`: runs only a seeded sample of each op's cases.
    - `budget`: the total seconds for all ops, counted from when the target has loaded.
    - `jobs`: the most processes that share the ops. A script then needs a `__main__` guard.
    - `device`, `python`: where the target computes, and the interpreter that runs it.
    - `baseline`: the faults that it lists are marked `known`, and left out of `Report.news`.

    Ctrl-C ends the check early, with what was found so far.
    """
    if jobs < 1 or not (budget is None or budget > 0):
        raise CannotCheckError("the number of jobs and the budget must be positive")
    if in_process and (python or jobs > 1):
        raise CannotCheckError("in_process cannot be combined with `python` or several jobs")
    ops = select([only] if isinstance(only, str) else only)
    given = None if cases is None else _by_op(cases)
    if given is not None and not (ops := [op for op in ops if op in given]):
        raise CannotCheckError("none of the given cases belongs to a chosen op")
    baseline = baseline or Baseline()
    if timeout is None:
        timeout = _TIMEOUT_WITH_COMPILER if target == "inductor" else TIMEOUT
    settings = Settings(target, seed, timeout, in_process, strict, quick, device, python, baseline)
    jobs = min(jobs, math.ceil(len(ops) / _OPS_PER_JOB))
    schedule = _Schedule(seed, given, keep, progress, jobs)
    report = Report(target, seed, device=device, is_generated=given is None)
    stream = random.get_rng_state()  # The cases of random ops reseed the generator.
    try:
        with closing(Jobs(settings, jobs) if jobs > 1 else OneJob(settings)) as pool:
            schedule.run(pool, ops, budget or math.inf, is_quick=quick)
    except KeyboardInterrupt:
        report.interrupted = True
    finally:
        random.set_rng_state(stream)
    for op in ops:
        if op in schedule.parts:
            report.extend(schedule.parts[op])
        else:
            report.unreached.append(op)
    report.findings.sort(key=lambda each: each.rank)
    report.skipped += schedule.not_kept
    if not report.judged and not report.interrupted:
        raise NothingJudgedError(report)
    report.fixed = baseline.fixed(report)
    return report


class NothingJudgedError(CannotCheckError):
    """No case could be judged. The report says what was unsupported."""

    def __init__(self, report: Report) -> None:
        super().__init__(_why_nothing(report))
        self.report = report


def _by_op(cases: Iterable[Case]) -> dict[str, list[Case]]:
    found: dict[str, list[Case]] = {}
    for case in cases:
        named = case.but(form=case.form or case.op, rule=case.rule or "given")
        found.setdefault(case.op, []).append(named)
    if unknown := found.keys() - set(public_ops()):
        raise CannotCheckError(f"a case is of {min(unknown)!r}, which is not an op")
    return found


def _why_nothing(report: Report) -> str:
    if report.errors:
        return f"the oracle itself failed\n{next(iter(report.errors.values()))}"
    if report.unreached:
        return "the budget ran out before any case was judged"
    reasons = [reason for each in report.unsupported.values() for reason in each]
    example = f" ({reasons[0]})" if reasons else ""
    return f"{report.target} supports none of the chosen ops{example}"


@dataclass
class _Schedule:
    seed: int
    given: dict[str, list[Case]] | None
    keep: Callable[[Case], bool] | None
    progress: Callable[[str, int, int], None] | None
    jobs: int
    parts: dict[str, Report] = field(default_factory=dict)
    not_kept: Counter[str] = field(default_factory=Counter)

    def run(self, pool: Jobs | OneJob, ops: list[str], budget: float, is_quick: bool) -> None:
        """Runs each op on a share of the budget, then reruns unfinished ops in the time left."""
        deadline = time.monotonic() + budget
        for op, part in pool.reports(self._tasks(ops, deadline, in_shares=True)):
            self.parts[op] = part
        short = [op for op, part in self.parts.items() if part.skipped[op] and not is_quick]
        for op, part in pool.reports(self._tasks(short, deadline, in_shares=False)):
            if part.judged[op] > self.parts[op].judged[op]:
                self.parts[op] = part

    def _tasks(self, ops: list[str], deadline: float, in_shares: bool) -> Iterator[Task]:
        for done, op in enumerate(ops):
            if (left := deadline - time.monotonic()) <= 0:
                return
            if self.progress:
                self.progress(op, done, len(ops))
            share = min(1, self.jobs / (len(ops) - done)) if in_shares else 1
            yield Task(op, self._cases(op), left * share)

    def _cases(self, op: str) -> list[Case] | None:
        """Returns an op's cases, or None if the job is to generate them when it needs them."""
        if self.given is None and self.keep is None:
            return None
        cases = checked_cases(op, self.seed) if self.given is None else self.given[op]
        kept = list(filter(self.keep, cases))
        self.not_kept[op] = len(cases) - len(kept)
        return kept
