"""The findings of a check, grouped by likely cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.reports.harm import Harm
from refflow.oracle.reports.plots import Plot

FORMAT_VERSION = 1

PASSED = "passed"  # `Report.matrix` counts this beside the verdicts.


@dataclass
class Finding:
    """The cases of one op that fail in one way, and the smallest input that shows it."""

    op: str
    verdict: Verdict
    call: str  # The smallest case, in one line.
    expected: str
    actual: str
    repro: str  # The same case as a program in the target's own API.
    cases: int = 1
    rules: list[str] = field(default_factory=list)  # The rules that made the failing cases.
    dtypes: list[str] = field(default_factory=list)  # The dtypes of those cases' inputs.
    cause: str = ""  # What the cases have in common, in words that other ops can share.
    reason: str = ""  # Why this is a convention of the target's, if it is one.
    known: bool = False  # Whether the baseline lists it.
    # The dtypes for each rule, as a baseline lists them.
    where: dict[str, list[str]] = field(default_factory=dict)
    # The dtypes under which its cases are counted in `Report.matrix`.
    columns: list[str] = field(default_factory=list)
    plot: Plot | None = None
    harm: Harm = Harm.WRONG  # The worst harm among its cases.

    @property
    def scope(self) -> str:
        cases = f"{self.cases} case{'s' * (self.cases != 1)}"
        return f"{cases}: {', '.join(self.rules)}; {', '.join(self.dtypes) or 'no tensors'}"

    @property
    def rank(self) -> tuple[bool, int, int]:
        """A key that sorts faults first, and among them the most harmful first."""
        return not self.verdict.is_fault, self.harm.rank, list(Verdict).index(self.verdict)

    @property
    def title(self) -> str:
        """The verdict, with the harm where the verdict does not imply it."""
        is_implied = self.harm in (Harm.CRASH, Harm.WRONG, Harm.API) or (
            self.harm is Harm.SMALL and self.verdict in (Verdict.INACCURATE, Verdict.SUSPECT)
        )
        return self.verdict if is_implied else f"{self.verdict}: {self.harm}"

    @property
    def contrast(self) -> str:
        if self.verdict in (Verdict.UNEXPECTED_ERROR, Verdict.CRASH, Verdict.HANG):
            return self.actual
        return f"{self.actual}, expected {self.expected}"

    def as_json(self) -> dict[str, Any]:
        names = (each.name for each in fields(self) if each.name not in ("columns", "plot"))
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        return f"{self.op}: {self.verdict} ({self.scope})\n{self.repro}"


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups findings of one rank and one cause, whatever their ops.

    The most harmful groups come first, and among those the largest.
    """
    groups: dict[tuple[object, str], list[Finding]] = {}
    for each in findings:
        cause = each.reason or each.cause or each.contrast
        groups.setdefault((each.rank, cause), []).append(each)
    return sorted(groups.values(), key=lambda group: (group[0].rank, -len(group)))


@dataclass
class Report:
    target: str
    seed: int
    findings: list[Finding] = field(default_factory=list)  # The faults.
    suspects: list[Finding] = field(default_factory=list)
    conventions: list[Finding] = field(default_factory=list)
    # For each op, the number of unsupported cases for each reason.
    unsupported: dict[str, Counter[str]] = field(default_factory=dict)
    judged: Counter[str] = field(default_factory=Counter)  # The number of cases for each op.
    # For each op, the cases that were given up after crashes.
    abandoned: Counter[str] = field(default_factory=Counter)
    # For each primitive, the cases in which a backend's kernel ran.
    kernels: Counter[str] = field(default_factory=Counter)
    interrupted: bool = False
    # For each op, the number of cases left out of a quick check or skipped for lack of time.
    skipped: Counter[str] = field(default_factory=Counter)
    unreached: list[str] = field(default_factory=list)  # The ops for which no time was left.
    # For each op, the oracle's own first failure.
    errors: dict[str, str] = field(default_factory=dict)
    # The cases by op, dtype and verdict.
    matrix: dict[str, dict[str, Counter[str]]] = field(default_factory=dict)
    # The ops and verdicts in the baseline that no longer fail.
    fixed: list[tuple[str, str]] = field(default_factory=list)
    device: str | None = None
    is_generated: bool = True  # Whether the cases are the oracle's own.
    # The lines of a case list that cannot run, and why.
    bad_lines: dict[int, str] = field(default_factory=dict)
    listed: int = 0  # The number of distinct calls plus the number of bad lines in a case list.
    # The number of cases judged for each rule, or for each line of a case list.
    rules: Counter[str] = field(default_factory=Counter)

    @property
    def news(self) -> list[Finding]:
        """The faults that the baseline does not list, or all faults if there is no baseline."""
        return [each for each in self.findings if not each.known]

    @property
    def share_run(self) -> str:
        """Says how much of a case list was judged."""
        ran = len(self.rules)
        return f"{ran:,} of the list's {self.listed:,} calls ran ({100 * ran // self.listed}%)"

    def is_complete(self, op: str) -> bool:
        """Whether every generated case of the op was tried, so that no finding can be missing."""
        has_gaps = self.skipped[op] or self.abandoned[op] or op in self.errors
        return self.is_generated and self.judged[op] > 0 and not has_gaps

    def add(self, finding: Finding) -> None:
        apart = {Verdict.SUSPECT: self.suspects, Verdict.CONVENTION: self.conventions}
        apart.get(finding.verdict, self.findings).append(finding)

    def count(self, op: str, dtype: str, verdict: str) -> None:
        self.matrix.setdefault(op, {}).setdefault(dtype, Counter())[verdict] += 1

    def extend(self, part: Report) -> None:
        """Adds a report on other ops to this one."""
        for each in fields(self):
            ours, theirs = getattr(self, each.name), getattr(part, each.name)
            if isinstance(ours, list):
                ours.extend(theirs)
            elif isinstance(ours, dict):
                ours.update(theirs)

    def as_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "target": self.target,
            "device": self.device,
            "seed": self.seed,
            "interrupted": self.interrupted,
            "findings": [each.as_json() for each in self.findings],
            "suspects": [each.as_json() for each in self.suspects],
            "conventions": [each.as_json() for each in self.conventions],
            "unsupported": [
                {"op": op, "verdict": Verdict.UNSUPPORTED, "reasons": dict(reasons)}
                for op, reasons in self.unsupported.items()
            ],
            "fixed": [{"op": op, "verdict": verdict} for op, verdict in self.fixed],
            "judged": dict(self.judged),
            "skipped": dict(self.skipped),
            "abandoned": dict(self.abandoned),
            "unreached": self.unreached,
            "errors": self.errors,
            "bad_lines": self.bad_lines,
            "calls": {"listed": self.listed, "run": len(self.rules)} if self.listed else None,
            "kernels": dict(self.kernels),
            "matrix": self.matrix,
        }
