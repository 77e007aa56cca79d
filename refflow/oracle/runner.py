"""A whole check: each op's cases, run on a target, judged, and grouped into findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from refflow.core import random
from refflow.oracle import repro
from refflow.oracle.case import Case, Judged, call
from refflow.oracle.cases import cases_of, select
from refflow.oracle.judge import Mismatch, Verdict, judge
from refflow.oracle.outcome import CannotCheckError, Outcome
from refflow.oracle.report import Finding, Report
from refflow.oracle.source import LONGEST_LITERAL
from refflow.oracle.truth import Truth
from refflow.oracle.worker import CrashError, HangError, Local, Worker

TIMEOUT = 20.0  # seconds for one case

# A crash costs a new process, so it ends the op's cases of that rule, and so many end the op.
# A hang costs the whole timeout, and ends the op at once.
_CRASHES = 3


def check(
    target: str,
    only: Sequence[str] = ("*",),
    *,
    seed: int = 0,
    timeout: float = TIMEOUT,
    in_process: bool = False,
    strict: bool = False,
    keep: Callable[[Case], bool] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Judges a target on the ops that match a glob in `only`, or raises `CannotCheckError`.

    - `in_process`: no worker, so it starts at once, but nothing survives a crash or ends a hang.
    - `strict`: strides, aliasing, version counters and exception classes count too.
    - `keep`: chooses among the cases.
    - `progress`: is told each op's name before it runs, how many are done, and how many there are.

    Ctrl-C ends the check early, with what was found so far.
    """
    ops = select(only)
    report = Report(target, seed)
    with closing(Local(target) if in_process else Worker(target, timeout)) as host:
        checker = _Checker(host, report, strict)
        stream = random.get_rng_state()  # the random ops' cases seed it
        try:
            for done, op in enumerate(ops):
                if progress:
                    progress(op, done, len(ops))
                checker.check(op, seed, keep)
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            random.set_rng_state(stream)
    if not report.judged and not report.interrupted:
        reasons = [reason for each in report.unsupported.values() for reason in each]
        example = f" ({reasons[0]})" if reasons else ""
        raise CannotCheckError(f"{target} supports none of the chosen ops{example}")
    return report


class _Failure(NamedTuple):
    case: Case
    mismatch: Mismatch
    expected: Outcome


@dataclass
class _Checker:
    host: Worker | Local
    report: Report
    strict: bool

    def check(self, op: str, seed: int, keep: Callable[[Case], bool] | None) -> None:
        if not (forms := self.host.ask("forms", op)()):
            self.report.unsupported[op] = Counter({f"there is no {op}": 1})
            return
        cases = [case for case in filter(keep, cases_of(op, seed)) if case.form in forms]
        if not self._differentiates:
            cases = [case for case in cases if not case.has_gradient]
        groups: dict[tuple[Verdict, str], list[_Failure]] = {}
        for failure in self._failures(op, cases):
            verdict, symptom = failure.mismatch.verdict, failure.mismatch.symptom
            groups.setdefault((verdict, symptom), []).append(failure)
        for group in groups.values():
            self.report.add(self._finding(group))

    def _failures(self, op: str, cases: Sequence[Case]) -> Iterator[_Failure]:
        fatal_rules: set[str] = set()
        has_hung = False
        for case in cases:
            if has_hung or case.rule in fatal_rules or len(fatal_rules) == _CRASHES:
                self.report.abandoned[op] += 1
                continue
            failure = self._try(case)
            verdict = failure and failure.mismatch.verdict
            if failure and verdict is Verdict.UNSUPPORTED:
                self.report.unsupported.setdefault(op, Counter())[failure.mismatch.actual] += 1
                continue
            self.report.judged[op] += 1
            has_hung = verdict is Verdict.HANG
            if verdict is Verdict.CRASH:
                fatal_rules.add(case.rule)
            if failure:
                yield failure

    def _try(self, case: Case) -> _Failure | None:
        if case.judged is Judged.SEEDED and not self._shares_stream:
            case = case.but(judged=Judged.LAYOUT)
        return self._run(case)

    def _run(self, case: Case) -> _Failure | None:
        reply = self.host.ask("run", case, self.strict)
        truth = Truth(case, self.strict)  # while the worker computes
        try:
            actual = reply()
        except (CrashError, HangError) as error:
            verdict = Verdict.CRASH if isinstance(error, CrashError) else Verdict.HANG
            expected = str(truth.outcome.raised or "a result")
            return _Failure(case, Mismatch(verdict, expected, str(error)), truth.outcome)
        self.report.kernels.update(actual.kernels)
        mismatch = judge(truth, actual, self.strict)
        return _Failure(case, mismatch, truth.outcome) if mismatch else None

    @cached_property
    def _differentiates(self) -> bool:
        return bool(self.host.ask("differentiates")())

    @cached_property
    def _shares_stream(self) -> bool:
        """Whether a seed gives the target the random numbers that it gives PyTorch."""
        probe = call(8).but(op="rand", form="rand", judged=Judged.SEEDED)
        return bool(self.host.ask("forms", "rand")()) and self._run(probe) is None

    def _finding(self, group: list[_Failure]) -> Finding:
        """Cases come with the plainest first, so the first short one makes the best repro."""
        simplest = min(group, key=lambda each: each.case.size > LONGEST_LITERAL)
        if (smaller := repro.one_element(simplest.case, simplest.mismatch)) is not None:
            again = self._run(smaller)
            if again and again.mismatch.verdict is simplest.mismatch.verdict:
                simplest = again
        case, mismatch, expected = simplest
        needs_backward = ".grad" in mismatch.shown or mismatch.shown == "result"
        backward = repro.differentiated(expected) if needs_backward else None
        return Finding(
            case.op,
            mismatch.verdict,
            repro.summary(case, mismatch),
            mismatch.expected,
            mismatch.actual,
            repro.program(self.host.ask("program", case, backward)(), mismatch),
            len(group),
            list(dict.fromkeys(each.case.rule for each in group)),
            list(dict.fromkeys(dtype for each in group for dtype in each.case.dtypes)),
        )
