"""Shows a job's progress in a terminal."""

from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from trainmaster.api.status import Status


def figures(status: Status) -> str:
    progress = status.progress
    if progress is None:
        return ""
    parts = [f"{progress.step}/{progress.max_steps}"]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4f}")
    if progress.tokens_per_second is not None:
        parts.append(f"{progress.tokens_per_second:,} tokens/s")
    if progress.shared_tokens and progress.shared_tokens >= 0.05:
        parts.append(f"{progress.shared_tokens:.0%} shared")
    if progress.eta:
        parts.append(f"ETA {progress.eta}")
    return "  ".join(parts)


class ProgressDisplay:
    """A bar below the log. Where the output is not a terminal, the trainer's step lines take its place."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("Starting", total=None, figures="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def log(self, line: str) -> None:
        if not (self._console.is_terminal and line.startswith("step ") and "validation" not in line):
            self._console.print(line)

    def show(self, status: Status) -> None:
        progress = status.progress
        self._bar.update(
            self._task,
            description=status.reason,
            completed=progress.step if progress else 0,
            total=progress.max_steps if progress else None,
            figures=figures(status),
        )
