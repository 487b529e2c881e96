"""The commands. Heavy libraries are imported inside those that need them."""

from importlib.metadata import version
from typing import Annotated

import typer

from trainmaster.cli import cluster, compare, deploy, generate, importing, init, plan, render, run, tools

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for commands in (init, importing, plan, run, tools, generate, compare, render, deploy, cluster):
    app.add_typer(commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("trainmaster"))
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train language models, here or on Kubernetes."""
