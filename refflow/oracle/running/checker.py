"""Runs one op's cases on a target, judges them, and groups the failures into findings."""

from __future__ import annotations

import math
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from refflow.oracle.bounds.judge import Mismatch, Verdict, judge
from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Derivative, Judged, call
from refflow.oracle.cases import checked_cases
from refflow.oracle.outcome import CannotCheckError, Outcome
from refflow.oracle.reports import causes, plots, repro
from refflow.oracle.reports.baseline import Baseline, Entry
from refflow.oracle.reports.harm import Harm, harm_of
from refflow.oracle.reports.report import PASSED, Finding, Report
from refflow.oracle.reports.source import LONGEST_LITERAL
from refflow.oracle.running import probes, quick, shrinking
from refflow.oracle.running.trial import Trial, main_dtype
from refflow.oracle.running.worker import CrashError, HangError, Local, Worker

# After a crash the worker must restart, and a hang also wastes the whole timeout. These costs are
# added up. At the first limit, the remaining cases of the rule that made the case are skipped. At
# the second, all remaining cases of the op are skipped.
_COST = {Verdict.CRASH: 1, Verdict.HANG: 2}
_PATIENCE_WITH_RULE, _PATIENCE_WITH_OP = 4, 8

# The reruns allowed for shrinking a finding.
_RERUNS = {Verdict.HANG: 0, Verdict.CRASH: 2, Verdict.CONVENTION: 2}
_RERUNS_OTHERWISE, _RERUNS_WHEN_QUICK = 60, 12


@dataclass(frozen=True)
class Settings:
    target: str
    seed: int
    timeout: float
    in_process: bool
    strict: bool
    is_quick: bool
    device: str | None
    python: str | None
    baseline: Baseline


class Task(NamedTuple):
    op: str
    cases: Sequence[Case] | None = None  # None stands for the op's generated cases.
    seconds: float = math.inf


class _Kind(NamedTuple):
    """The key by which failing cases are grouped into one finding."""

    verdict: Verdict
    symptom: str
    cause: str
    reason: str
    is_known: bool


@dataclass
class _Group:
    failures: list[Trial] = field(default_factory=list)  # The failing cases as they were generated.
    # The cases to report. A suspect case is replaced by a probe that the target failed, if any.
    shown: list[Trial] = field(default_factory=list)


class Checker:
    def __init__(self, settings: Settings) -> None:
        self._settings = s = settings
        self._host: Worker | Local = (
            Local(s.target, s.device)
            if s.in_process
            else Worker(s.target, s.timeout, s.device, s.python)
        )

    def close(self) -> None:
        self._host.close()

    def check(self, task: Task) -> Report:
        """Returns the report on one op, which does not depend on the ops before it."""
        op, report = task.op, Report(self._settings.target, self._settings.seed)
        deadline = time.monotonic() + task.seconds
        if not (forms := self._host.ask("forms", op)()):
            report.unsupported[op] = Counter({f"there is no {op}": 1})
            return report
        cases = checked_cases(op, self._settings.seed) if task.cases is None else task.cases
        cases = [
            case
            for case in cases
            if case.form in forms
            and (case.derivative in self._derivatives or not case.has_gradient)
        ]
        trials = [trial for _, trial in sorted(self._trials(cases, deadline, report))]
        groups: dict[_Kind, _Group] = {}
        for trial in trials:
            shown = self._settled(trial)
            kind = self._kind(trial.case, shown)
            report.count(op, main_dtype(trial.case), kind.verdict if kind else PASSED)
            if kind:
                group = groups.setdefault(kind, _Group())
                group.failures.append(trial)
                group.shown.append(shown)
        is_hurried = self._settings.is_quick or time.monotonic() > deadline
        for kind, group in groups.items():
            report.add(self._finding(kind, group, trials, is_hurried))
        return report

    def _trials(
        self, cases: Sequence[Case], deadline: float, report: Report
    ) -> Iterator[tuple[int, Trial]]:
        """Yields the cases that were judged, with their positions. The others are only counted."""
        is_quick, seed = self._settings.is_quick, self._settings.seed
        is_rationed = is_quick or deadline < math.inf
        order = quick.by_priority(cases, seed) if is_rationed else range(len(cases))
        losses: Counter[str] = Counter()
        for at in order:
            case, op = cases[at], cases[at].op
            is_late = report.judged[op] and time.monotonic() > deadline
            if is_late or (is_quick and report.judged[op] >= quick.SAMPLE):
                report.skipped[op] += 1
            elif losses[case.rule] >= _PATIENCE_WITH_RULE or losses.total() >= _PATIENCE_WITH_OP:
                report.abandoned[op] += 1
            elif trial := self._guarded(case, report):
                report.kernels.update(trial.actual.kernels)
                if trial.mismatch and trial.mismatch.verdict is Verdict.UNSUPPORTED:
                    report.unsupported.setdefault(op, Counter())[trial.mismatch.actual] += 1
                    report.count(op, main_dtype(case), Verdict.UNSUPPORTED)
                    continue
                report.judged[op] += 1
                report.rules[case.rule] += 1
                losses[case.rule] += _COST.get(trial.mismatch.verdict, 0) if trial.mismatch else 0
                yield at, trial

    def _guarded(self, case: Case, report: Report) -> Trial | None:
        """Runs a case, and returns None if the oracle itself fails on it.

        That failure is recorded in the report. If the target runs in this process, it is raised.
        """
        if case.judged is Judged.SEEDED and not self._shares_stream:
            case = case.but(judged=Judged.LAYOUT)
        try:
            return self._run(case)
        except Exception as error:
            if self._settings.in_process or isinstance(error, CannotCheckError):
                raise
            report.errors.setdefault(case.op, traceback.format_exc())
            self._host.close()  # The worker's reply may still be on its way.
            return None

    def _run(self, case: Case, truth: Truth | None = None) -> Trial:
        strict, profile = self._settings.strict, self._profile
        reply = self._host.ask("run", case, strict)
        # This runs while the worker computes.
        truth = truth or Truth(case, strict, profile=profile)
        try:
            actual = reply()
        except (CrashError, HangError) as error:
            verdict = Verdict.CRASH if isinstance(error, CrashError) else Verdict.HANG
            expected = str(truth.outcome.raised or "a result")
            return Trial(case, truth.outcome, Outcome(), Mismatch(verdict, expected, str(error)))
        return Trial(case, truth.outcome, actual, judge(truth, actual, strict))

    @cached_property
    def _profile(self) -> Profile:
        profile: Profile = self._host.ask("profile")()
        return profile

    @cached_property
    def _derivatives(self) -> set[Derivative]:
        return set(self._host.ask("derivatives")())

    @cached_property
    def _shares_stream(self) -> bool:
        """Whether the target draws the same random numbers as PyTorch does from the same seed."""
        probe = call(8).but(op="rand", form="rand", judged=Judged.SEEDED)
        return bool(self._host.ask("forms", "rand")()) and self._run(probe).mismatch is None

    def _settled(self, trial: Trial) -> Trial:
        """Replaces a suspect trial by an exact probe that the target fails, if there is one."""
        if trial.mismatch is None or trial.mismatch.verdict is not Verdict.SUSPECT:
            return trial

        def run(case: Case) -> Outcome:
            outcome: Outcome = self._host.ask("run", case, False)()
            return outcome

        try:
            found = probes.settle(trial.case, trial.mismatch, run, self._profile)
        except (CrashError, HangError):
            return trial
        return Trial(found[0], found[2], Outcome(), found[1]) if found else trial

    def _kind(self, case: Case, shown: Trial) -> _Kind | None:
        if (mismatch := shown.mismatch) is None:
            return None
        verdict = mismatch.verdict
        if verdict.is_fault:
            reason = self._host.ask("convention", case.op, verdict, case.rule, case.dtypes)()
            if reason:
                return _Kind(Verdict.CONVENTION, "", "", reason, False)
        is_known = Entry.of(case, verdict) in self._settings.baseline.entries
        return _Kind(verdict, mismatch.symptom, causes.cause(shown.case, mismatch), "", is_known)

    def _finding(
        self, kind: _Kind, group: _Group, trials: Sequence[Trial], is_hurried: bool
    ) -> Finding:
        # Start from the most harmful failure. Among those that are small enough, take the first,
        # because the simplest cases come first.
        simplest = min(
            group.shown, key=lambda each: (_harm(each).rank, max(each.case.size, LONGEST_LITERAL))
        )
        reruns = _RERUNS.get(kind.verdict, _RERUNS_WHEN_QUICK if is_hurried else _RERUNS_OTHERWISE)
        case, expected, _, mismatch = self._shrunk(simplest, reruns)
        assert mismatch is not None
        is_derivative = any(label in mismatch.shown for label in expected.gradients)
        needs_backward = is_derivative or mismatch.shown == "result"
        backward = repro.differentiated(expected) if needs_backward else None
        cases = [each.case for each in group.failures]
        where: dict[str, list[str]] = {}
        for entry in dict.fromkeys(Entry.of(each, kind.verdict) for each in cases):
            where.setdefault(entry.rule, []).append(entry.dtypes)
        return Finding(
            case.op,
            kind.verdict,
            repro.summary(case, mismatch),
            mismatch.expected,
            mismatch.actual,
            repro.program(self._host.ask("program", case, backward)(), mismatch),
            len(cases),
            rules=list(where),
            dtypes=list(dict.fromkeys(dtype for each in cases for dtype in each.dtypes)),
            cause=kind.cause or causes.pattern(cases, case),
            reason=kind.reason,
            known=kind.is_known,
            where=where,
            columns=list(dict.fromkeys(map(main_dtype, cases))),
            plot=plots.plot(group.failures, trials),
            harm=_harm(simplest),
        )

    def _shrunk(self, failure: Trial, reruns: int) -> Trial:
        def symptoms(trial: Trial) -> tuple[Verdict, str, str] | None:
            found = trial.mismatch
            return found and (found.verdict, found.symptom, causes.cause(trial.case, found))

        def rerun(case: Case) -> Trial | None:
            truth = Truth(case, self._settings.strict, profile=self._profile)
            if bool(truth.outcome.raised) != bool(failure.expected.raised):
                return None  # Shrinking has changed whether the call is valid.
            again = self._run(case, truth)
            return (
                again
                if symptoms(again) == symptoms(failure) and _harm(again) is _harm(failure)
                else None
            )

        return shrinking.shrink(failure, rerun, reruns)


def _harm(failure: Trial) -> Harm:
    assert failure.mismatch is not None
    return harm_of(failure.case, failure.mismatch)
