"""What a check found, grouped by likely cause."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from refflow.oracle.judge import Verdict

FORMAT_VERSION = 1


@dataclass
class Finding:
    """The cases of one op that fail in one way, and the simplest of them."""

    op: str
    verdict: Verdict
    call: str  # the simplest case, in a line
    expected: str
    actual: str
    repro: str  # the same case as a program in the target's own API
    cases: int = 1
    rules: list[str] = field(default_factory=list)  # those that made the failing cases
    dtypes: list[str] = field(default_factory=list)  # of their inputs

    def __str__(self) -> str:
        scope = f"{self.cases} cases: {', '.join(self.rules)}; {', '.join(self.dtypes)}"
        return f"{self.op}: {self.verdict} ({scope})\n{self.repro}"


@dataclass
class Report:
    target: str
    seed: int
    findings: list[Finding] = field(default_factory=list)  # the faults
    suspects: list[Finding] = field(default_factory=list)
    conventions: list[Finding] = field(default_factory=list)
    unsupported: dict[str, Counter[str]] = field(default_factory=dict)  # by op, cases by reason
    judged: Counter[str] = field(default_factory=Counter)  # cases, by op
    abandoned: Counter[str] = field(default_factory=Counter)  # cases not run after crashes, by op
    kernels: Counter[str] = field(default_factory=Counter)  # cases, by backend kernel that ran
    interrupted: bool = False

    def add(self, finding: Finding) -> None:
        apart = {Verdict.SUSPECT: self.suspects, Verdict.CONVENTION: self.conventions}
        apart.get(finding.verdict, self.findings).append(finding)

    def as_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "target": self.target,
            "seed": self.seed,
            "interrupted": self.interrupted,
            "findings": [asdict(each) for each in self.findings],
            "suspects": [asdict(each) for each in self.suspects],
            "conventions": [asdict(each) for each in self.conventions],
            "unsupported": [
                {"op": op, "verdict": Verdict.UNSUPPORTED, "reasons": dict(reasons)}
                for op, reasons in self.unsupported.items()
            ],
            "judged": dict(self.judged),
            "abandoned": dict(self.abandoned),
            "kernels": dict(self.kernels),
        }
