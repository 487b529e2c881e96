"""`trainmaster compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.cli.arguments import Format, Style, Volumes, fail, printable, read_volumes
from trainmaster.cli.tools import call_tool

app = typer.Typer()


def _table(found: Json) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in ("", *found["names"]):
        table.add_column(Text(printable(name)), overflow="fold")
    for section in ("results", "curves", "settings"):
        for label, cells in found[section].items():
            best = found["best"].get(label)
            texts = (
                Text(printable(cell) + " *" * (number == best), "bold" * (number == best))
                for number, cell in enumerate(cells)
            )
            table.add_row(Text(printable(label)), *texts)
        table.add_row()
    return table


@app.command()
def compare(
    outputs: Annotated[list[str], typer.Argument(metavar="OUTPUT_DIR...", help="The jobs' output locations.")],
    page: Annotated[Path | None, typer.Option("--html", help="Also write a page with the curves.")] = None,
    volumes: Volumes = None,
    style: Format = Style.text,
) -> None:
    """Show runs side by side: their scores, their curves, and the settings that differ."""
    claims = [location.root for location in map(Location.parse, outputs) if location.scheme == "pvc"]
    figures, tables, html = call_tool("compare", outputs, read_volumes(volumes, claims))
    if style is Style.json:
        typer.echo(json.dumps(figures, indent=2))
    else:
        Console().print(_table(tables))
        for text in tables["warnings"]:
            typer.echo(f"Warning: {text}")
    if page:
        try:
            page.write_text(html, encoding="utf-8", errors="replace")
        except OSError as error:
            fail(f"--html: {error}")
