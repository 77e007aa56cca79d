"""The `refflow` command, which parses arguments and prints results."""

import typer

from refflow.cli import golden, launch, run
from refflow.cli.check import check
from refflow.cli.compare import compare
from refflow.cli.explain import explain
from refflow.cli.info import info
from refflow.cli.install_as_torch import install_as_torch
from refflow.cli.map import map_apis

app = typer.Typer(
    help="PyTorch's semantics as readable NumPy, and an oracle for other implementations.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command()(check)
app.command()(compare)
app.command()(explain)
app.command()(info)
app.command()(install_as_torch)
app.command(context_settings=run.SETTINGS)(run.run)
app.command(context_settings=launch.SETTINGS)(launch.launch)
app.add_typer(golden.app, name="golden")
app.command("map")(map_apis)


def main() -> None:
    app(prog_name="refflow")
