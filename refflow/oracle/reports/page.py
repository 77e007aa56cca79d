"""Renders a report as one self-contained HTML page, with a script for its controls."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import resources

from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.cases.inputs import DTYPES
from refflow.oracle.reports import chart
from refflow.oracle.reports.escaping import visible
from refflow.oracle.reports.report import PASSED, Finding, Report, by_cause
from refflow.version import __version__

# The tones run from worst to best. A cell of the matrix takes the colour of its worst case.
_TONES = {
    "fatal": (Verdict.CRASH, Verdict.HANG),
    "wrong": (Verdict.WRONG_VALUE, Verdict.WRONG_GRADIENT),
    "inaccurate": (Verdict.INACCURATE,),
    "form": tuple(each for each in Verdict if each.is_fault),
    "apart": (Verdict.SUSPECT, Verdict.CONVENTION),
    "passed": (PASSED,),
    "unsupported": (Verdict.UNSUPPORTED,),
}
_LEGEND = {
    "fatal": "crash or hang",
    "wrong": "wrong value",
    "form": "dtype, shape or error",
    "apart": "suspect or convention",
}
_SHORTER = {"float": "f", "uint": "u", "int": "i", "complex": "c"}


def render(report: Report) -> str:
    assets = resources.files(__package__)
    findings = [*report.findings, *report.suspects, *report.conventions]
    name = _text(report.target + (f" on {report.device}" if report.device else ""))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>refflow check: {name}</title>
<style>{assets.joinpath("page.css").read_text("utf-8")}</style>
</head>
<body>
<header>
<div><h1><span>refflow check</span> {name}</h1><p>{_text(" · ".join(_notes(report)))}</p></div>
<dl>{_totals(report)}</dl>
</header>
{_filters(report, findings)}
<main>
<section id="matrix">{_matrix(report)}</section>
<section id="findings">
{"".join(map(_group, by_cause(findings)))}
<p id="nothing" {"hidden" * bool(findings)}>No findings.</p>
</section>
</main>
<script>{assets.joinpath("page.js").read_text("utf-8")}</script>
</body>
</html>
"""


def _text(text: str) -> str:
    return html.escape(visible(text))


def _tone(verdicts: Iterable[str]) -> str:
    present = set(verdicts)
    return next(tone for tone, members in _TONES.items() if present.intersection(members))


def _notes(report: Report) -> Iterator[str]:
    yield f"refflow {__version__}, seed {report.seed}"
    if report.listed:
        yield report.share_run
    if report.interrupted:
        yield "interrupted"
    if left_out := report.skipped.total() + report.abandoned.total():
        yield f"{left_out:,} cases not run"
    if report.unreached:
        yield f"{len(report.unreached):,} ops not reached"
    if lacking := [op for op in report.unsupported if not report.judged[op]]:
        yield f"{len(lacking):,} ops unsupported"
    if report.errors:
        yield f"the oracle itself failed on {', '.join(report.errors)}"
    if report.fixed:
        yield "fixed: " + ", ".join(f"{op} ({verdict})" for op, verdict in report.fixed)


def _totals(report: Report) -> str:
    totals = {
        "cases": report.judged.total(),
        "ops": len(report.judged),
        "ops with faults": len({each.op for each in report.findings}),
        "findings": len(report.findings),
    }
    if len(report.news) != len(report.findings):
        totals["new"] = len(report.news)
    return "".join(f"<div><dt>{name}</dt><dd>{n:,}</dd></div>" for name, n in totals.items())


def _columns(report: Report) -> list[str]:
    present = {dtype for row in report.matrix.values() for dtype in row}
    return [each for each in DTYPES if each in present] + sorted(present - set(DTYPES))


def _filters(report: Report, findings: list[Finding]) -> str:
    counts = Counter(each.verdict for each in findings)
    chips = "".join(
        f'<button class="{_tone([each])}" value="{each}" aria-pressed="false">'
        f"{each} <b>{counts[each]}</b></button>"
        for each in Verdict
        if counts[each]
    )
    options = "".join(f"<option>{_text(each)}</option>" for each in _columns(report))
    has_known = any(each.known for each in findings)
    return f"""<nav>
<input id="search" type="search" placeholder="Op or cause" aria-label="Op or cause">
<select id="dtype" aria-label="dtype"><option value="">Any dtype</option>{options}</select>
{chips}
<label {"hidden" * (not has_known)}><input id="news" type="checkbox"> Only new findings</label>
<label><input id="clean" type="checkbox" {"checked" * (not findings)}> Clean ops too</label>
</nav>"""


def _matrix(report: Report) -> str:
    columns = _columns(report)
    head = "".join(f'<th title="{_text(each)}">{_text(_short(each))}</th>' for each in columns)
    rows = "\n".join(_row(op, cells, columns) for op, cells in sorted(report.matrix.items()))
    legend = "".join(f'<li class="{tone}">{_LEGEND.get(tone, tone)}</li>' for tone in _TONES)
    table = f"<thead><tr><th></th>{head}</tr></thead><tbody>{rows}</tbody>"
    return f"<ul>{legend}</ul><table>{table}</table>"


def _row(op: str, cells: dict[str, Counter[str]], columns: list[str]) -> str:
    name = f'<th title="{_text(op)}">{_text(op.replace("nn.functional.", "F."))}</th>'
    row = "".join(_cell(each, cells.get(each)) for each in columns)
    return f'<tr data-op="{_text(op)}">{name}{row}</tr>'


def _short(dtype: str) -> str:
    for word, letter in _SHORTER.items():
        dtype = dtype.replace(word, letter)
    return dtype


def _cell(dtype: str, verdicts: Counter[str] | None) -> str:
    if not verdicts:
        return "<td></td>"
    failed = verdicts.total() - verdicts[PASSED] - verdicts[Verdict.UNSUPPORTED]
    title = f"{dtype}: " + ", ".join(f"{n} {verdict}" for verdict, n in verdicts.most_common())
    marks = f'class="{_tone(verdicts)}" data-dtype="{_text(dtype)}" title="{_text(title)}"'
    return f"<td {marks}>{failed or ''}</td>"


def _group(findings: list[Finding]) -> str:
    first, ops = findings[0], ", ".join(dict.fromkeys(each.op for each in findings))
    badge = f'<span class="badge {_tone([first.verdict])}">{first.title}</span>'
    heading = f"<h2>{badge} {_text(first.reason or first.cause or ops)}</h2>"
    return f"<article>{heading}\n{''.join(map(_finding, findings))}</article>\n"


def _finding(finding: Finding) -> str:
    marks = {
        "op": finding.op,
        "verdict": finding.verdict,
        "cause": finding.reason or finding.cause,
        "dtypes": " ".join(finding.columns),
        "new": "yes" * (finding.verdict.is_fault and not finding.known),
    }
    data = " ".join(f'data-{name}="{_text(value)}"' for name, value in marks.items())
    return f"""<details {data}>
<summary><code>{_text(finding.call)}</code>{"<i>known</i>" * finding.known}
<span>{_text(finding.contrast)}</span></summary>
<p>{_text(finding.scope)}</p>
<div><pre><button>Copy</button><code>{_text(finding.repro)}</code></pre>
{chart.render(finding.plot) if finding.plot else ""}</div>
</details>
"""
