"""Prints a report as a few lines for each cause, followed by the totals."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from refflow.oracle import Finding, Report, Verdict
from refflow.oracle.reports.escaping import one_line, visible
from refflow.oracle.reports.report import by_cause

_REPROS = 3  # Repros are printed if there are at most this many findings.
_CAUSES = 8  # The number of causes that are shown for each verdict.
_NAMES = 8  # The number of ops that a list names.
_MESSAGE = 90  # The length at which a message is cut, in characters.


def show(report: Report, has_file: bool) -> None:
    """Prints a report. The faults that a baseline lists are only counted."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    ranked = sorted(report.news + report.suspects, key=lambda each: each.rank)
    for title, group in itertools.groupby(ranked, lambda each: each.title):
        found = list(group)
        style = "bold red" if found[0].verdict.is_fault else "bold"
        console.print(f"{title} ({len(found)})", style=style)
        _causes(console, found)
        console.print()
    if len(report.news) <= _REPROS:
        for finding in report.news:
            console.print(f"# {finding.op}: {finding.verdict}", style="bold")
            console.print(visible(finding.repro))
    for line in _notes(report):
        console.print(one_line(line), style="dim")
    if report.fixed:
        fixed = listed(f"{op} ({verdict})" for op, verdict in report.fixed)
        console.print(one_line(f"fixed since the baseline: {fixed}"), style="green")
    if report.errors:
        first = next(iter(report.errors.values())).strip()
        console.print(f"the oracle itself failed on cases of {listed(report.errors)}", style="red")
        console.print(visible(first), style="dim")
    console.print(one_line(_totals(report)), style="bold red" if report.news else "bold green")
    if len(report.news) > _REPROS and not has_file:
        console.print("For a program that shows each, use --html FILE or narrow with --only.")


def _causes(console: Console, findings: Sequence[Finding]) -> None:
    groups = by_cause(findings)
    for first, *others in groups[:_CAUSES]:
        call = Text.assemble("  ", (_line(first.call), "cyan"), f": {_line(first.contrast)}")
        console.print(call)
        ops = listed(each.op for each in others if each.op != first.op)
        # The cause of an error is its message, which has just been shown.
        is_told = first.verdict in (Verdict.MISSING_ERROR, Verdict.UNEXPECTED_ERROR)
        if notes := [*filter(None, ["" if is_told else first.cause, ops and f"likewise {ops}"])]:
            console.print(f"    {one_line('; '.join(notes))}", style="dim")
    if rest := [each.op for group in groups[_CAUSES:] for each in group]:
        console.print(f"  also in {listed(rest)}")


def _line(text: str) -> str:
    line = visible(" ".join(text.split()))
    return line if len(line) <= _MESSAGE else f"{line[:_MESSAGE]} ..."


def _notes(report: Report) -> Iterable[str]:
    conventions = by_cause(report.conventions)
    for group in conventions[:_CAUSES]:
        reason = _line(group[0].reason or group[0].cause)
        yield f"convention ({reason}): {listed(each.op for each in group)}"
    if ops := [each.op for group in conventions[_CAUSES:] for each in group]:
        yield f"other conventions: {listed(ops)}"
    if ops := [op for op in report.unsupported if not report.judged[op]]:
        yield f"unsupported: {listed(ops)}"
    if skipped := sum(why.total() for op, why in report.unsupported.items() if report.judged[op]):
        yield f"unsupported: {count(skipped, 'case')} of the ops that were checked"
    if report.abandoned.total():
        yield f"not run after many crashes or hangs: some cases of {listed(report.abandoned)}"
    if report.skipped.total():
        yield f"outside the sample or the budget: {count(report.skipped.total(), 'case')}"
    if report.listed:
        yield report.share_run
    if report.bad_lines:
        yield f"not run: {count(len(report.bad_lines), 'bad or oversized line')}"
    if report.unreached:
        yield f"not reached: {listed(report.unreached)}"
    if report.kernels:
        yield f"the backend's own kernels ran for {count(len(report.kernels), 'primitive')}"
    if known := len(report.findings) - len(report.news):
        yield f"known from the baseline: {count(known, 'finding')}"
    if report.interrupted:
        yield "interrupted: these are the findings so far"


def _totals(report: Report) -> str:
    scope = f"{count(report.judged.total(), 'case')} of {count(len(report.judged), 'op')}"
    new = "new " * (len(report.news) != len(report.findings))
    if not report.news:
        return f"{report.target}: no {new}faults in {scope}"
    ops = count(len({each.op for each in report.news}), "op")
    return f"{report.target}: {count(len(report.news), f'{new}finding')} in {ops}, from {scope}"


def listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    rest = len(unique) - _NAMES
    return ", ".join(unique[:_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
