"""Runs the product the way a user does."""

import json
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.documents import dump_documents

TRAINMASTER = str(Path(sys.executable).with_name("trainmaster"))


def write_manifest(folder: Path, spec: Json) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    job = {"apiVersion": "trainmaster.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "benchmark"}}
    file = folder / "job.yaml"
    file.write_text(dump_documents([job | {"spec": spec | {"output": {"location": str(folder / "output")}}}]))
    return file


def train(folder: Path, spec: Json) -> list[Json]:
    """The lines of metrics.jsonl. The output is in folder/output."""
    command = [sys.executable, "-m", "trainmaster", "run", write_manifest(folder, spec)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return read_rows(folder / "output/metrics.jsonl")


def read_rows(file: Path) -> list[Json]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def write_rows(file: Path, rows: Any) -> str:
    with file.open("w") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)
    return str(file)


def print_table(rows: list[Json], *libraries: str) -> None:
    """As Markdown, followed by what it was measured on."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    for cells in (columns, ["---"] * len(columns), *([row.get(key, "") for key in columns] for row in rows)):
        print(f"| {' | '.join(map(str, cells))} |")
    about = Path("/proc/cpuinfo").read_text().splitlines()
    processors = [line.partition(": ")[2] for line in about if line.startswith("model name")] or [platform.machine()]
    versions = "".join(f", {name} {version(name)}" for name in libraries)
    print(f"\n{len(processors)} cores of {processors[0]}, Python {platform.python_version()}{versions}")
