"""`refflow check`."""

from __future__ import annotations

import json
import os
import traceback
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from refflow import oracle
from refflow.cli import summary
from refflow.oracle.runner import TIMEOUT

CLEAN, FAULTS, CANNOT_RUN, INTERRUPTED = 0, 1, 2, 130

_TARGETS = "torch, numpy, fast, cuda, reference, or any importable module with PyTorch's API."


def check(
    target: Annotated[str, typer.Argument(help=_TARGETS, show_default=False)],
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB,...", help="Check only these ops, such as `sum,conv*`."),
    ] = None,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Write every finding, with its repro, here."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the cases' random values.")] = 0,
    timeout: Annotated[
        float, typer.Option(help="Seconds before a case counts as a hang.")
    ] = TIMEOUT,
) -> None:
    """Judge an implementation of PyTorch's ops on generated edge cases, within derived bounds.

    Exits with 0 when it is clean, 1 when it has faults, and 2 when the check cannot run.
    """
    globs = [glob.strip() for each in only or ["*"] for glob in each.split(",") if glob.strip()]
    if not globs:
        _give_up("--only needs an op's name or a glob")
    if not timeout > 0:
        _give_up(f"--timeout must be a positive number of seconds, not {timeout:g}")
    if json_file and (obstacle := _why_not_writable(json_file)):
        _give_up(f"cannot write {json_file}: {obstacle}")
    try:
        report = _with_progress(target, globs, seed, timeout)
    except oracle.CannotCheckError as error:
        _give_up(str(error))
    except Exception:  # Python would exit with 1, which here blames the target
        _give_up(f"the oracle itself failed\n{traceback.format_exc()}")
    summary.show(report, json_file)
    if json_file:
        try:
            json_file.write_text(json.dumps(report.as_json(), indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            _give_up(f"cannot write {json_file}: {error.strerror}")
    raise typer.Exit(INTERRUPTED if report.interrupted else FAULTS if report.findings else CLEAN)


def _with_progress(target: str, globs: list[str], seed: int, timeout: float) -> oracle.Report:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    label = TextColumn("{task.description}", markup=False)
    with Progress(*columns, label, console=console, transient=True) as bar:
        task = bar.add_task(f"loading {target}", total=None)

        def progress(op: str, done: int, total: int) -> None:
            bar.update(task, description=op, completed=done, total=total)
            if not console.is_terminal and done and done % 50 == 0:  # a log shows no bar
                console.print(f"{done} of {total} ops", highlight=False)

        return oracle.check(target, globs, seed=seed, timeout=timeout, progress=progress)


def _why_not_writable(path: Path) -> str | None:
    """Asked before the check, which is long. A report that is there stays as it is until then."""
    is_new = not os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        return error.strerror
    if is_new:
        path.unlink()
    return None


def _give_up(message: str) -> NoReturn:
    typer.echo(f"refflow check: {message}", err=True)
    raise typer.Exit(CANNOT_RUN)
