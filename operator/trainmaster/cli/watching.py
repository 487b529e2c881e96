"""What `trainmaster watch` shows."""

from collections.abc import Iterator
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from trainmaster.api.base import Json
from trainmaster.api.status import Status
from trainmaster.cli.arguments import printable
from trainmaster.cli.display import figures

_BLOCKS = " \u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_HEIGHT, _WIDTH = 5, 60


def loss_curve(losses: dict[int, float]) -> list[str]:
    values = list(losses.values())
    count = min(len(values), _WIDTH)
    parts = [values[column * len(values) // count : (column + 1) * len(values) // count] for column in range(count)]
    means = [sum(part) / len(part) for part in parts]
    low, high = min(means), max(means)
    eighths = [1 + round((mean - low) / (high - low or 1) * (8 * _HEIGHT - 1)) for mean in means]
    labels = {_HEIGHT - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    rows = [
        f"{labels.get(row, ''):>8} " + "".join(_BLOCKS[min(8, max(0, height - 8 * row))] for height in eighths)
        for row in reversed(range(_HEIGHT))
    ]
    return [*rows, f"{'':8} loss, steps {min(losses)} to {max(losses)}"]


def _table(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> Table:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    return table


class Screen:
    """Where the output is not a terminal, it gets a line for each change, and the whole screen once at the end."""

    def __init__(self, name: str) -> None:
        self._name, self._losses = name, dict[int, float]()
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, status: Status, events: list[Json]) -> None:
        if status.progress and status.progress.loss is not None:
            step = status.progress.step  # after a fault, later steps are done again
            self._losses = {seen: loss for seen, loss in self._losses.items() if seen < step}
            self._losses[step] = status.progress.loss
        if not self._console.is_terminal:
            self._console.print(f"{status.phase} ({status.reason})  {figures(status)}", soft_wrap=True)
        self._live.update(Group(*self._parts(status, events)), refresh=True)

    def _parts(self, status: Status, events: list[Json]) -> Iterator[RenderableType]:
        yield printable(f"{self._name}: {status.phase} ({status.reason}). {status.message}")
        if refused := status.refused_edit:
            yield printable(f"The edit was refused ({refused.reason}): {refused.message}")
        if progress := status.progress:
            bar = Table.grid(padding=(0, 1))
            bar.add_row(ProgressBar(progress.max_steps, progress.step, width=24), figures(status))
            yield bar
        if len(self._losses) > 1:
            yield from ("", *loss_curve(self._losses))
        yield from (printable(f"Warning: {warning}") for warning in status.warnings or ())
        attempts: list[tuple[object, ...]] = [
            (each.number, each.last_step, each.restarts, each.reason, each.message) for each in status.attempts[-5:]
        ]
        yield from ("", _table(("Attempt", "Step", "Restarts", "End", ""), attempts))
        recent: list[tuple[object, ...]] = [
            (event["metadata"]["creationTimestamp"][11:19], event.get("reason"), event.get("message"))
            for event in events[-5:]
        ]
        yield from ("", _table(("UTC", "Event", ""), recent))
