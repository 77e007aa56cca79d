"""The options and exit statuses that the oracle's commands share."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from refflow.oracle import CannotCheckError
from refflow.oracle.reports.escaping import visible

CLEAN, FAULTS, CANNOT_RUN, INTERRUPTED = 0, 1, 2, 130

Only = Annotated[
    list[str] | None, typer.Option(metavar="GLOB,...", help="Only these ops, such as `sum,conv*`.")
]
Quick = Annotated[bool, typer.Option("--quick", help="Only a sample of each op's cases.")]
Seed = Annotated[int, typer.Option(min=0, help="Chooses the cases' random values.")]


def globs(only: list[str] | None) -> list[str]:
    if not (found := listed(only or ["*"])):
        raise CannotCheckError("--only needs an op's name or a glob")
    return found


def listed(values: list[str]) -> list[str]:
    """Returns the values of an option that may be repeated, and may hold commas."""
    return [item.strip() for each in values for item in each.split(",") if item.strip()]


@contextmanager
def reporting_errors(command: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # typer ends quietly, as after `| head`.
        raise
    except Exception as error:  # Python would exit with 1, which means that the target has faults.
        is_foreseen = isinstance(error, CannotCheckError)
        why = str(error) if is_foreseen else f"the oracle itself failed\n{traceback.format_exc()}"
        typer.echo(f"refflow {command}: {visible(why)}", err=True)
        raise typer.Exit(CANNOT_RUN) from None
