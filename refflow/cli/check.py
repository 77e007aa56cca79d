"""The `refflow check` command."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from refflow import oracle
from refflow.cli import options, summary
from refflow.cli.options import CANNOT_RUN, CLEAN, FAULTS, INTERRUPTED
from refflow.cli.progress import progress_bar
from refflow.oracle import Baseline, CannotCheckError, Report
from refflow.oracle.porting.lists import BadLine, check_list
from refflow.oracle.reports import documents, junit, page
from refflow.oracle.reports.escaping import one_line

_TARGETS = (
    "torch, inductor, onnxruntime, tensorflow, paddle, jax, mlx, tinygrad, numpy, fast, cuda, "
    "reference, an adapter's .py file, or any importable module with PyTorch's API."
)

_MOST_JOBS = 4  # This caps the default, since each job loads the target, which may take a gigabyte.


def check(
    target: Annotated[str, typer.Argument(help=_TARGETS, show_default=False)],
    only: options.Only = None,
    cases_file: Annotated[
        Path | None,
        typer.Option("--cases", metavar="FILE", help="Judge the calls of a PaddleAPITest list."),
    ] = None,
    quick: options.Quick = False,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Share so much time among the ops.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Processes that share the ops. By default a core each, up to 4."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Where the target computes, such as `cuda:0`.")
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="The interpreter of the environment that has the target."
        ),
    ] = None,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Write every finding, with its repro, here."),
    ] = None,
    junit_file: Annotated[
        Path | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML here.")
    ] = None,
    html_file: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write a page to browse here.")
    ] = None,
    baseline_file: Annotated[
        Path | None,
        typer.Option("--baseline", metavar="FILE", help="Fail only on faults not listed here."),
    ] = None,
    update_baseline: Annotated[
        bool, typer.Option("--update-baseline", help="Write the faults found to that file.")
    ] = False,
    seed: options.Seed = 0,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long before a case counts as a hang. The default is 20, or 300 for inductor.",
        ),
    ] = None,
) -> None:
    """Judge an implementation of PyTorch's ops on generated edge cases, within derived bounds.

    Exits with 0 when it is clean, 1 when it has faults, and 2 when the check cannot run.
    """
    formats = ((json_file, _as_json), (junit_file, junit.render), (html_file, page.render))
    files: list[tuple[Path, Callable[[Report], str]]] = [(at, how) for at, how in formats if at]
    with options.reporting_errors("check"):
        globs = options.globs(only)
        for name, seconds in (("--timeout", timeout), ("--budget", budget)):
            if seconds is not None and not seconds > 0:
                raise CannotCheckError(
                    f"{name} must be a positive number of seconds, not {seconds:g}"
                )
        baseline = _baseline(baseline_file, update_baseline)
        _require_writable([path for path, _ in files], baseline_file)
        with progress_bar(f"loading {target}") as progress:
            report = _checking(cases_file)(
                target,
                only=globs,
                seed=seed,
                timeout=timeout,
                progress=progress,
                quick=quick,
                budget=budget,
                jobs=jobs or (1 if device or target == "cuda" else _default_jobs()),
                device=device,
                python=python,
                baseline=baseline,
            )
        try:
            for path, render in files:
                documents.write(path, render(report))
        finally:
            summary.show(report, has_file=bool(files))
        if files:
            typer.echo(f"The full report is in {' and '.join(str(path) for path, _ in files)}.")
        if baseline_file and update_baseline:
            baseline.updated(report).write(baseline_file)
            typer.echo(f"{baseline_file} now lists these faults.")
    raise typer.Exit(_status(report, is_accepted=update_baseline))


def _checking(cases_file: Path | None) -> Callable[..., Report]:
    def complain(line: BadLine) -> None:
        typer.echo(one_line(f"{cases_file}, line {line.number}: {line.reason}"), err=True)

    return partial(check_list, path=cases_file, complain=complain) if cases_file else oracle.check


def _status(report: Report, is_accepted: bool) -> int:
    if report.interrupted:
        return INTERRUPTED
    if report.news and not is_accepted:
        return FAULTS
    return CANNOT_RUN if report.errors else CLEAN


def _as_json(report: Report) -> str:
    return json.dumps(report.as_json(), indent=2) + "\n"


def _default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_JOBS)


def _baseline(path: Path | None, is_updated: bool) -> Baseline:
    if path is None:
        if is_updated:
            raise CannotCheckError("--update-baseline needs --baseline FILE")
        return Baseline()
    if is_updated:
        _require_writable([path])
    if path.exists():
        return Baseline.read(path)
    if not is_updated:
        raise CannotCheckError(f"there is no {path}; --update-baseline writes it")
    return Baseline()


def _require_writable(paths: list[Path], baseline: Path | None = None) -> None:
    """Fails before the long check starts if a report cannot be written. No file is changed."""
    taken = {baseline.resolve()} if baseline else set()
    for path in paths:
        if path.resolve() in taken:
            raise CannotCheckError(f"{path} is named for two purposes; give each its own file")
        taken.add(path.resolve())
        is_new = not os.path.lexists(path)
        try:
            path.open("a").close()
        except OSError as error:
            raise CannotCheckError(f"cannot write {path}: {error.strerror}") from None
        if is_new:
            path.unlink()
