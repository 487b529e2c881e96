"""What preparing rows takes, and what is left for the training pods to do."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import typer

from benchmarks.common import TRAINMASTER, print_table, write_manifest, write_rows
from tests.cluster.harness import OPERATOR_NAMESPACE, Cluster, Namespace
from tests.cluster.jobs import tiny_job
from tests.support.models import download
from tests.support.waiting import wait_for
from trainmaster.api.base import Json

_ONE_EACH = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_TINY = dict.fromkeys(_ONE_EACH, 1) | {"hidden_size": 64, "intermediate_size": 64}

# The same work: token ids with a stop token, and where the completion begins.
_DATASETS_MAP = """
import sys, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
def tokenize(rows):
    whole = [a + b + tokenizer.eos_token for a, b in zip(rows["prompt"], rows["completion"])]
    prompts, ids = (tokenizer(texts, return_attention_mask=False)["input_ids"] for texts in (rows["prompt"], whole))
    return {"input_ids": ids, "prompt_length": list(map(len, prompts))}
rows = datasets.Dataset.from_json(sys.argv[2], cache_dir=sys.argv[3])
rows.map(tokenize, batched=True, num_proc=2, remove_columns=rows.column_names)
"""


def orders(count: int) -> Iterator[Json]:
    for number in range(count):
        yield {
            "prompt": f"Order {number} left warehouse {number % 97} on day {number % 365} with {number % 13} "
            "parcels for a customer who has asked twice where it is. Write a short reply.",
            "completion": f" Your order {number} is on its way, and should arrive within {number % 7 + 1} days.",
        }


def spec_of(data: str, rows: int) -> Json:
    return {
        "model": {"source": f"{data}/model", "init": "random", "config": _TINY},
        "data": {"train": [{"source": f"{data}/{rows}.jsonl"}]},
        "training": {"globalBatchSize": 2, "maxSteps": 3, "sequenceLength": 256},
    }


def seconds_on(cores: int, *command: str | Path) -> float:
    started, chosen = time.monotonic(), ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    subprocess.run(["taskset", "-c", chosen, *command], check=True, stdout=sys.stderr)
    return time.monotonic() - started


def preparing(data: Path, rows: int) -> dict[str, float]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for cores in (1, 2):
            manifest = write_manifest(Path(folder, str(cores)), spec_of(str(data), rows))
            figures[f"`trainmaster prepare`, {cores} of 2 cores"] = seconds_on(cores, TRAINMASTER, "prepare", manifest)
        peer = (sys.executable, "-c", _DATASETS_MAP, data / "model", data / f"{rows}.jsonl", folder)
        return figures | {"`datasets.map`, batched, two processes": seconds_on(2, *peer)}


def to_step_one(team: Namespace, output: Path, rows: int) -> float:
    """From the start of the training pod's first process. Only `cache/` is left for the next job."""
    changes = {"output": {"location": f"pvc://models/{output.name}"}, "runPolicy": {"prepare": "always"}}
    team.apply(tiny_job(**spec_of("pvc://data", rows), **changes))
    while not (status := team.status("demo")).get("attempts"):
        assert status.get("phase") != "Failed", status
        time.sleep(2)
    (supervisor,) = wait_for(lambda: team.cluster.processes("trainmaster-trainer"))
    started, steps = supervisor.create_time(), output / "metrics.jsonl"
    while not (steps.exists() and steps.stat().st_size):
        time.sleep(0.02)
    seconds = time.time() - started
    team.finish("demo")
    typer.echo(f"{rows} rows: {seconds:.2f} s", err=True)
    team.kubectl("delete", "trainingjob", "demo", "--cascade=foreground")
    for each in output.iterdir():
        if each.name != "cache":
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    return seconds


def starting(data: Path, sizes: tuple[int, ...], runs: int) -> dict[str, float]:
    cluster = Cluster()
    with tempfile.TemporaryDirectory() as models:
        Path(models).chmod(0o777)
        cluster.start()
        try:
            cluster.namespace(OPERATOR_NAMESPACE)
            cluster.helm_install()
            team = cluster.namespace()
            team.claim("data", data)
            team.claim("models", models)
            rounds = [[to_step_one(team, Path(models, str(rows)), rows) for rows in sizes] for _ in range(runs)]
        finally:
            cluster.stop()
    return {
        f"The training pod's start to step 1, {rows:,} rows": statistics.median(seconds)
        for rows, seconds in zip(sizes, zip(*rounds, strict=True), strict=True)
    }


def main(rows: int = 1_000_000, runs: int = 3, on_a_cluster: bool = True) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        shutil.copytree(download("HuggingFaceTB/SmolLM2-135M"), data / "model")
        for count in (1000, rows):
            write_rows(data / f"{count}.jsonl", orders(count))
        for path in (data, *data.rglob("*")):  # pods read it as another user
            path.chmod(0o755)
        figures = preparing(data, rows)
        typer.echo(figures, err=True)
        figures |= starting(data, (1000, rows), runs) if on_a_cluster else {}
    print_table([{"": name, "Seconds": f"{value:.1f}"} for name, value in figures.items()], "transformers", "datasets")


if __name__ == "__main__":
    typer.run(main)
