"""A report as a short text: a line or two for each kind of fault, then the totals."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from refflow.oracle import Finding, Report, Verdict

_REPROS = 3  # up to so many findings are shown with their programs
_ENTRIES = 12  # for each verdict
_NAMES = 8  # in a list of ops
_MESSAGE = 70  # characters


def show(report: Report, json_file: Path | None) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for verdict in Verdict:
        found = [each for each in report.findings + report.suspects if each.verdict is verdict]
        if found:
            console.print(
                f"{verdict} ({len(found)})", style="bold red" if verdict.is_fault else "bold"
            )
            _entries(console, found)
            console.print()
    if len(report.findings) <= _REPROS:
        for finding in report.findings:
            console.print(f"# {finding.op}: {finding.verdict}", style="bold")
            console.print(finding.repro)
    for line in _asides(report):
        console.print(line, style="dim")
    console.print(_totals(report), style="bold red" if report.findings else "bold green")
    if json_file:
        console.print(f"The full report is in {json_file}.")
    elif len(report.findings) > _REPROS:
        console.print("For a program that shows each, use --json FILE or narrow with --only.")


def _entries(console: Console, findings: Sequence[Finding]) -> None:
    """Ops that go wrong in the same words share an entry."""
    alike: dict[str, list[Finding]] = {}
    for finding in findings:
        alike.setdefault(_contrast(finding), []).append(finding)
    groups = sorted(alike.values(), key=len, reverse=True)
    for first, *others in groups[:_ENTRIES]:
        console.print(Text.assemble("  ", (first.call, "cyan"), f": {_contrast(first)}"))
        if others:
            console.print(f"    likewise {_listed(each.op for each in others)}", style="dim")
    if rest := [each.op for group in groups[_ENTRIES:] for each in group]:
        console.print(f"  also in {_listed(rest)}")


def _contrast(finding: Finding) -> str:
    if finding.verdict is Verdict.MISSING_ERROR:
        return f"expected {finding.expected.partition(':')[0]}"
    if finding.verdict in (Verdict.UNEXPECTED_ERROR, Verdict.CRASH, Verdict.HANG):
        return textwrap.shorten(finding.actual, _MESSAGE, placeholder=" ...")
    return f"{finding.actual}, expected {finding.expected}"


def _asides(report: Report) -> Iterable[str]:
    if ops := [each.op for each in report.conventions]:
        yield f"convention, computes what PyTorch does not implement: {_listed(ops)}"
    if ops := [op for op in report.unsupported if not report.judged[op]]:
        yield f"unsupported: {_listed(ops)}"
    if skipped := sum(why.total() for op, why in report.unsupported.items() if report.judged[op]):
        yield f"unsupported: {_count(skipped, 'case')} of the ops that were checked"
    if report.abandoned.total():
        yield f"not run after a crash or a hang: some cases of {_listed(report.abandoned)}"
    if report.kernels:
        yield f"the backend's own kernels ran for {_count(len(report.kernels), 'primitive')}"
    if report.interrupted:
        yield "interrupted: these are the findings so far"


def _totals(report: Report) -> str:
    scope = f"{_count(report.judged.total(), 'case')} of {_count(len(report.judged), 'op')}"
    if not report.findings:
        return f"{report.target}: no faults in {scope}"
    ops = _count(len({each.op for each in report.findings}), "op")
    return f"{report.target}: {_count(len(report.findings), 'finding')} in {ops}, from {scope}"


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    rest = len(unique) - _NAMES
    return ", ".join(unique[:_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
