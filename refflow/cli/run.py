"""The `refflow run` command."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from refflow import compat
from refflow.core.dispatch import backend as backends

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
"""The arguments after the script, or after `-m`, belong to the program."""


def run(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT | -m MODULE [ARGS]...", help="What you would write after `python`."
        ),
    ],
    backend: Annotated[
        str | None, typer.Option(help=f"The backend that computes: {', '.join(backends.NAMES)}.")
    ] = None,
) -> None:
    """Run a Python program in which `import torch` gives refflow, as it does in its children."""
    variables = os.environ | compat.environment()
    if backend is not None:
        try:
            backends.load(backend)
        except (ValueError, backends.BackendUnavailableError) as error:
            raise typer.BadParameter(str(error), param_hint="--backend") from None
        variables["REFFLOW_BACKEND"] = backend
    if program[0].startswith("-") and program[0] not in ("-m", "-c", "-"):
        # Some of Python's own options, such as -E, would quietly switch the import hook off.
        raise typer.BadParameter(f"expected a script, -m or -c, not {program[0]}")
    # Python itself runs the program, so its arguments, tracebacks, signals and status are normal.
    os.execve(sys.executable, [sys.executable, *program], variables)
