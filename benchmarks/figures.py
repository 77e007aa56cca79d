"""Rewrites the figures and the chart of docs/performance.md, from the output of `race --json`."""

from __future__ import annotations

import argparse
import json
import math
import re
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from racing.report import duration

DOCS = Path(__file__).parents[1] / "docs"
LINE, LABELS, PER_DOUBLING = 15, 230, 130  # pixels
TICKS = (0.5, 1, 2, 4)

Row = dict[str, Any]


def table(rows: list[Row]) -> str:
    lines = [
        "| Workload | PyTorch | refflow | Ratio | Range | Peak MB, PyTorch | Peak MB, refflow |"
    ]
    lines.append("|---" * 7 + "|")
    for row in rows:
        theirs, ours = row["torch_seconds"], row["candidate_seconds"]
        ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
        cells = [
            f"`{row['group']}/{row['name']}`",
            duration(median(theirs)),
            duration(median(ours)),
        ]
        cells += [f"{row['ratio']:.2f}", f"{min(ratios):.2f}–{max(ratios):.2f}"]
        cells += [str(row["torch_rss"] >> 20), str(row["candidate_rss"] >> 20)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def means(rows: list[Row]) -> str:
    lines = ["| Group | Geometric mean | Slowest row |", "|---|---|---|"]
    for group in dict.fromkeys(row["group"] for row in rows):
        members = [row for row in rows if row["group"] == group and row["name"] != "import"]
        slowest = min(members, key=lambda row: row["ratio"])
        mean = geometric_mean(row["ratio"] for row in members)
        lines.append(f"| `{group}` | {mean:.2f} | `{slowest['name']}`, {slowest['ratio']:.2f} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """A bar for each workload, from 1 to its ratio on a logarithmic scale."""

    def across(ratio: float) -> float:
        return LABELS + PER_DOUBLING * math.log2(max(ratio, TICKS[0]) / TICKS[0])

    width, bottom = (
        across(max(TICKS[-1], *(row["ratio"] for row in rows))) + 50,
        LINE * (len(rows) + 2),
    )
    parts = [f'<rect width="{width:.0f}" height="{bottom + LINE}" fill="white"/>']
    for tick in TICKS:
        x, colour = across(tick), "#333" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {LINE + 4}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x:.0f}" y="{LINE}" text-anchor="middle">{tick:g}×</text>')
    for number, row in enumerate(rows, 2):
        y, (left, right) = number * LINE, sorted([across(1), across(row["ratio"])])
        colour = "#2a7ab0" if row["ratio"] >= 1 else "#d1602b"
        name = f"{row['group']}/{row['name']}"
        parts += [
            f'<text x="{LABELS - 10}" y="{y + 9}" text-anchor="end">{name}</text>',
            f'<path d="M{left:.1f} {y}H{right:.1f}v11H{left:.1f}z" fill="{colour}"/>',
            f'<text x="{right + 4:.0f}" y="{y + 9}">{row["ratio"]:.2f}</text>',
        ]
    size = f'width="{width:.0f}" height="{bottom + LINE}" font-family="sans-serif" font-size="11"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    runs = [json.loads(path.read_text()) for path in parser.parse_args().results]
    rows = [row for run in runs for row in run["workloads"]]
    if failed := [row["name"] for row in rows if row["failure"]]:
        parser.error(f"these workloads failed: {', '.join(failed)}")
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    for start, made in (("Group", means(rows)), ("Workload", table(rows))):
        page = re.sub(rf"(?m)^\| {start} \|.*\n(\|.*\n)*", made + "\n", page)
    (DOCS / "performance.md").write_text(page, encoding="utf-8")
    (DOCS / "performance.svg").write_text(chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
