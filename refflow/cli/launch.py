"""The `refflow launch` command."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from refflow import compat

# The arguments after the script's name belong to the script.
SETTINGS = {"allow_interspersed_args": False}


def launch(
    script: Annotated[str, typer.Argument(help="A Python file, or with `-m` a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    ranks: Annotated[
        int,
        typer.Option(
            "-n", "--nproc-per-node", "--nproc_per_node", min=1, help="The number of processes."
        ),
    ] = 1,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run a module.")] = False,
    timeout: Annotated[
        float | None,
        typer.Option(min=0.001, help="Seconds that a rank waits for another. The default is 1800."),
    ] = None,
) -> None:
    """Run a script as several ranks on this host. If one fails, all are ended.

    In the ranks, `import torch` gives refflow.
    """
    from refflow.distributed import launcher

    if not module and not os.path.exists(script):
        typer.echo(f"refflow launch: there is no file {script}", err=True)
        raise typer.Exit(2)
    os.environ.update(compat.environment())  # PyTorch's ranks could not join this job.
    command = [sys.executable, *["-m"] * module, script, *(arguments or [])]
    raise typer.Exit(launcher.launch(command, ranks, timeout))
