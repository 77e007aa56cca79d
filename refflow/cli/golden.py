"""The `refflow golden` commands."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from refflow.cli import options
from refflow.cli.options import CLEAN, FAULTS
from refflow.cli.progress import progress_bar
from refflow.cli.summary import count, listed
from refflow.oracle import golden
from refflow.oracle.reports import documents
from refflow.oracle.reports.escaping import one_line

app = typer.Typer(
    help="Cases, truths and bounds as files, for programs in any language.", no_args_is_help=True
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The golden files' folder.")]

_SHOWN = 3  # The number of cases that are shown for each op and verdict.


@app.command()
def write(
    folder: Folder,
    only: options.Only = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DTYPE,...", help="Only the cases whose data has one of these dtypes."
        ),
    ] = None,
    quick: options.Quick = False,
    large: Annotated[
        bool, typer.Option("--large", help="Also the cases of more than 20,000 elements.")
    ] = False,
    seed: options.Seed = 0,
) -> None:
    """Store inputs, truth, bounds, gradients and expected errors."""
    with options.reporting_errors("golden write"), progress_bar("") as progress:
        written = golden.write(
            folder,
            options.globs(only),
            seed=seed,
            dtypes=options.listed(dtype or []),
            quick=quick,
            large=large,
            progress=progress,
        )
    typer.echo(f"{folder}: {count(written.cases, 'case')} of {count(written.ops, 'op')}")


@app.command()
def verify(
    folder: Folder,
    outputs: Annotated[
        Path,
        typer.Argument(
            metavar="OUTPUTS", help="A safetensors file of results, or a folder of them."
        ),
    ],
    partial: Annotated[
        bool, typer.Option("--partial", help="Do not fail for cases that have no outputs.")
    ] = False,
    any_order: Annotated[
        bool,
        typer.Option("--any-order", help="Accept errors that only a sum's worst order explains."),
    ] = False,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write every fault here.")
    ] = None,
) -> None:
    """Judge what a program computed for the stored cases.

    Exits with 0 when all is right, 1 for faults or cases left out, and 2 when it cannot judge.
    """
    with options.reporting_errors("golden verify"):
        found = golden.verify(folder, outputs, any_order)
        _show(found)
        if json_file:
            lists = {"faults": found.faults, "suspects": found.suspects}
            named = {name: [each._asdict() for each in faults] for name, faults in lists.items()}
            documents.write(json_file, json.dumps(vars(found) | named, indent=2) + "\n")
    raise typer.Exit(FAULTS if found.faults or (found.missing and not partial) else CLEAN)


def _show(found: golden.Verification) -> None:
    groups: dict[tuple[str, str], list[golden.Fault]] = {}
    for fault in found.faults + found.suspects:
        groups.setdefault((fault.op, fault.verdict), []).append(fault)
    lines = []
    for (op, verdict), faults in groups.items():
        lines.append(f"{op}: {verdict} in {count(len(faults), 'case')}")
        lines += [f"  {each.id} ({each.rule}): {each.detail[:200]}" for each in faults[:_SHOWN]]
    if found.strays:
        lines.append(f"of no case, and ignored: {listed(found.strays)}")
    if found.missing:
        lines.append(f"no outputs for: {listed(found.missing)}")
    totals = {
        "failed": len(found.faults),
        "suspect": len(found.suspects),
        "without outputs": len(found.missing),
    }
    others = "".join(f", {number:,} {name}" for name, number in totals.items() if number)
    typer.echo("\n".join([*map(one_line, lines), f"{count(found.passed, 'case')} passed{others}"]))
