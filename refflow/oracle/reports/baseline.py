"""The faults that a project has accepted, so that its CI fails only on new ones."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.case import Case
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.reports import documents
from refflow.oracle.reports.report import Report

FORMAT, VERSION = "refflow-baseline", 1
LARGEST = 64 * documents.MIB


class Entry(NamedTuple):
    """Identifies a fault by its op, verdict, rule and dtypes, and not by values or messages."""

    op: str
    verdict: str
    rule: str
    dtypes: str  # The inputs' dtypes, such as "float32+int64".

    @classmethod
    def of(cls, case: Case, verdict: Verdict) -> Entry:
        return cls(case.op, verdict.value, case.rule, "+".join(case.dtypes))


@dataclass(frozen=True)
class Baseline:
    entries: frozenset[Entry] = frozenset()

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Baseline:
        known = documents.read(Path(path), FORMAT, VERSION, LARGEST).get("known")
        if not isinstance(known, list):
            raise CannotCheckError(f'cannot read {path}: it has no list "known"')
        entries: set[Entry] = set()
        for number, item in enumerate(known, 1):
            match item:
                case {
                    "op": str(op),
                    "verdict": str(how),
                    "rule": str(rule),
                    "dtypes": [*dtypes],
                } if how in list(Verdict) and all(isinstance(each, str) for each in dtypes):
                    entries.update(Entry(op, how, rule, each) for each in dtypes)
                case _:
                    raise CannotCheckError(
                        f"cannot read {path}: entry {number} needs an op, one of the verdicts, "
                        "a rule and a list of dtypes"
                    )
        return cls(frozenset(entries))

    def write(self, path: str | os.PathLike[str]) -> None:
        lines: dict[tuple[str, str, str], list[str]] = {}
        for entry in sorted(self.entries):
            lines.setdefault(entry[:3], []).append(entry.dtypes)
        known = [dict(zip(Entry._fields, (*key, each), strict=True)) for key, each in lines.items()]
        documents.write(Path(path), documents.text(FORMAT, VERSION, {}, "known", known), LARGEST)

    def fixed(self, report: Report) -> list[tuple[str, str]]:
        """Returns the op and the verdict of each listed fault that no longer occurs."""
        return sorted({entry[:2] for entry in self.entries - self.updated(report).entries})

    def updated(self, report: Report) -> Baseline:
        """Adds the report's faults. An entry is removed only if all of its op's cases were run."""
        found = {
            Entry(each.op, each.verdict.value, rule, dtypes)
            for each in report.findings
            for rule, listed in each.where.items()
            for dtypes in listed
        }
        return Baseline(
            frozenset(found | {e for e in self.entries if not report.is_complete(e.op)})
        )
