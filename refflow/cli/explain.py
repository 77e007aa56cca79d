"""The `refflow explain` command."""

from __future__ import annotations

import textwrap
from typing import Annotated

import typer
from rich.console import Console
from rich.syntax import Syntax

from refflow.autograd import forward_mode
from refflow.oracle import CannotCheckError
from refflow.oracle.reports import explanation
from refflow.transforms import batching


def explain(
    op: Annotated[str, typer.Argument(help="Such as `sum`, `linalg.inv` or `Tensor.view`.")],
    cuda: Annotated[bool, typer.Option("--cuda", help="Also show the CUDA source.")] = False,
) -> None:
    """Show what an op does at its edges, its source, its gradient and its kernels."""
    try:
        found = explanation.explain(op)
    except CannotCheckError as error:
        typer.echo(f"refflow explain: {error}", err=True)
        raise typer.Exit(2) from None
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

    def section(title: str, text: str, language: str | None = None) -> None:
        if not text:
            return
        console.print(f"\n{title}", style="bold")
        code = Syntax("", language or "text", theme="ansi_dark")
        console.print(code.highlight(textwrap.indent(text.rstrip(), "  ")), end="")

    console.print(f"{found.name}{found.signature}", style="bold")
    section("What it does", found.doc)
    section("Spellings", textwrap.fill(", ".join(found.spellings), 98))
    section("Result dtypes", "\n".join(map(" → ".join, found.grouped_dtypes())))
    section("0-d and empty inputs", "\n".join(map(" → ".join, found.edges.items())))
    section(found.source.place, found.source.text, "python")
    section("Primitives", "\n".join(map(str, found.parts)) or "None: it computes nothing.")
    for part in found.parts:
        for each in (*part.gradients, part.body):
            section(each.place, each.text, "python")
        rules = batching.describe(part.primitive), forward_mode.describe(part.primitive)
        section(f"Transforms of {part.primitive.name}", "vmap: {}\nforward mode: {}".format(*rules))
        if cuda:
            text = explanation.cuda_source(part) or "// There is no kernel."
            section(f"CUDA for {part.primitive.name}", text, "cuda")
