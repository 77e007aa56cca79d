"""The `refflow install-as-torch` command."""

from __future__ import annotations

from typing import Annotated

import typer

from refflow.compat.identity import RELEASE


def install_as_torch(
    version: Annotated[
        str,
        typer.Option(help="The release that installers see, for a project that pins another one."),
    ] = RELEASE,
) -> None:
    """Make `import torch` give refflow in this environment, and keep pip from fetching PyTorch."""
    from refflow.compat import distribution

    try:
        folder = distribution.install_as_torch(version)
    except (ValueError, RuntimeError, OSError) as error:
        typer.echo(f"refflow install-as-torch: {error}", err=True)
        raise typer.Exit(2) from None
    typer.echo(f"Installed refflow as torch {version} in {folder.parent}.")
    typer.echo("Install your project's requirements as usual. `pip uninstall torch` undoes this.")
