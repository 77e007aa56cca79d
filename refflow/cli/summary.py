"""A report as a short text: a line or two for each kind of fault, then the totals."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from refflow.oracle import Finding, Report, Verdict

_REPROS = 3  # up to so many findings are shown with their programs
_ENTRIES = 12  # for each verdict
_NAMES = 10  # in a list of ops


def show(report: Report, json_file: Path | None) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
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
            console.print(finding.repro, soft_wrap=True)
    for line in _asides(report):
        console.print(line, style="dim")
    console.print(_totals(report), style="bold red" if report.findings else "bold green")
    if json_file:
        console.print(f"The full report is in {json_file}.", soft_wrap=True)
    elif len(report.findings) > _REPROS:
        console.print("For a program that shows each, use --json FILE or narrow with --only.")


def _entries(console: Console, findings: Sequence[Finding]) -> None:
    """Ops that go wrong with the same words probably share the cause, and so share an entry."""
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.expected, finding.actual), []).append(finding)
    groups = sorted(alike.values(), key=len, reverse=True)
    for first, *others in groups[:_ENTRIES]:
        entry = Text.assemble((first.call, "cyan"), f": {first.actual}, expected {first.expected}")
        if others:
            entry.append(f"\n  likewise {_listed(each.op for each in others)}", style="dim")
        console.print(Padding(entry, (0, 0, 0, 2), expand=False))
    if rest := [each.op for group in groups[_ENTRIES:] for each in group]:
        console.print(Padding(f"also in {_listed(rest)}", (0, 0, 0, 2), expand=False))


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
