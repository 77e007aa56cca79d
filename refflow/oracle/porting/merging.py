"""Merges the reports on the batches of a PaddleAPITest list, which may share ops and findings."""

from __future__ import annotations

from collections import Counter

from refflow.oracle.reports.report import Finding, Report


def merge(report: Report, part: Report) -> None:
    earlier = {_kind(each): each for each in _all(report)}
    for finding in _all(part):
        if same := earlier.get(_kind(finding)):
            _absorb(same, finding)
        else:
            report.add(finding)
    for op, reasons in part.unsupported.items():
        report.unsupported.setdefault(op, Counter()).update(reasons)
    for op, columns in part.matrix.items():
        for dtype, verdicts in columns.items():
            report.matrix.setdefault(op, {}).setdefault(dtype, Counter()).update(verdicts)
    report.findings.sort(key=lambda each: each.rank)
    report.judged += part.judged
    report.rules += part.rules
    report.abandoned += part.abandoned
    report.skipped += part.skipped
    report.unreached += [op for op in part.unreached if op not in report.unreached]
    report.errors = part.errors | report.errors
    report.interrupted |= part.interrupted


def _all(report: Report) -> list[Finding]:
    return [*report.findings, *report.suspects, *report.conventions]


def _kind(finding: Finding) -> tuple[object, ...]:
    """Returns the key by which findings are merged.

    A cause is left out of the key if it names the line of the list that the case came from.
    """
    cause = "" if finding.rules[0] in finding.cause else finding.cause
    return finding.op, finding.rank, cause, finding.reason, finding.known


def _absorb(finding: Finding, later: Finding) -> None:
    """Adds a later finding's cases to an earlier one, which keeps its repro."""
    finding.cases += later.cases
    finding.cause = finding.cause if finding.cause == later.cause else ""
    finding.where |= later.where
    finding.rules = list(finding.where)
    finding.dtypes = list(dict.fromkeys(finding.dtypes + later.dtypes))
    finding.columns = list(dict.fromkeys(finding.columns + later.columns))
