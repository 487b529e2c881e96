"""`trainmaster import`."""

import typer

app = typer.Typer()
