"""The `refflow map` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from refflow.cli import options
from refflow.cli.summary import count
from refflow.oracle import CannotCheckError
from refflow.oracle.porting import markdown, tables
from refflow.oracle.reports import documents

_TARGETS = "paddle, jax, mlx, tinygrad, numpy, an adapter file, or a module with PyTorch's API."


def map_apis(
    target: Annotated[str, typer.Argument(help=_TARGETS, show_default=False)],
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB,...", help="Map only these, such as `sum,distributions.*`."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A `.md` file, or else a folder for a page to each API. The default is to print.",
        ),
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(metavar="PROGRAM", help="The interpreter that has the target installed."),
    ] = None,
) -> None:
    """Write Markdown tables that map each of PyTorch's APIs, and its parameters, to a target's."""
    title = Path(target).stem if target.endswith(".py") else target
    with options.reporting_errors("map"):
        entries = tables.entries(target, options.globs(only), python)
        if output is None:
            typer.echo(markdown.page(entries, title), nl=False)
            return
        if output.suffix.lower() == ".md" and not output.is_dir():
            documents.write(output, markdown.page(entries, title))
        else:
            _write_folder(output, markdown.pages(entries, title))
    typer.echo(f"Wrote {count(len(entries), 'table')} to {output}.")


def _write_folder(folder: Path, pages: dict[str, str]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotCheckError(f"cannot make the folder {folder}: {error.strerror}") from None
    for name, text in pages.items():
        documents.write(folder / name, text)
