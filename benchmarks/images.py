"""Training on images beside TRL, and the memory that preparing them takes: python -m benchmarks.images"""

import multiprocessing
import os
import resource
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.common import print_table, read_rows, train, write_manifest
from tests.support.paths import ROOT
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster.planning.environment import tuning_variables
from trainmaster.planning.plan import Planner

MODEL, ONE_TILE, BATCH = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}, 8
write_charts = runpy.run_path(str(ROOT / "examples/images/charts.py"))["write_charts"]
WORKLOADS = {"one question for each image": (24, 1, 1), "four questions, two epochs": (8, 4, 2)}


def spec_for(rows: Path, epochs: int) -> Json:
    return {
        "model": {"source": f"hf://{MODEL}", "imageProcessor": ONE_TILE},
        "lora": {"rank": 16},
        "data": {"train": [{"source": str(rows)}]},
        "training": {"epochs": epochs, "globalBatchSize": BATCH},
        "checkpoints": {"enabled": False},
    }


def trl_seconds(file: Path, epochs: int, micro_batch: int) -> float:
    """With the tower frozen, and adapters on the same layers."""
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from PIL import Image

    def as_chat(row: Json) -> Json:
        turns = {
            key: [{"role": role, "content": row[key]}]
            for key, role in (("prompt", "user"), ("completion", "assistant"))
        }
        return turns | {"images": [Image.open(file.parent / row["image"])]}

    lean: dict[str, Any] = {"gradient_checkpointing": False, "bf16": False, "max_length": None, "use_cpu": True}
    batches = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    trainer = trl.SFTTrainer(
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32),
        trl.SFTConfig(
            str(file.parent / "trl"), num_train_epochs=epochs, save_strategy="no", report_to=[], **lean, **batches
        ),
        train_dataset=datasets.Dataset.from_list(list(map(as_chat, read_rows(file)))),
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, **ONE_TILE),
        peft_config=peft.LoraConfig(r=16, target_modules=r".*text_model.*_proj"),
    )
    return trainer.train().metrics["train_runtime"]


def speed(folder: Path) -> None:
    table = []
    for number, (name, (images, questions, epochs)) in enumerate(WORKLOADS.items()):
        spec = spec_for(rows := write_charts(folder, f"speed-{number}", images, questions), epochs)
        (own := folder / f"run-{number}").mkdir()
        ours = sum(line["seconds"] for line in train(own, spec))
        typed = Spec.model_validate(spec | {"output": {"location": "unused"}})
        os.environ.update(tuning_variables(typed, Planner.of(typed).verdict().plan) | {"HF_HUB_DISABLE_TELEMETRY": "1"})
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
            theirs, size = min((fresh.apply(trl_seconds, (rows, epochs, size)), size) for size in (1, 4))
        row = {"Workload": name, "Rows trained": images * questions * epochs, "Trainmaster": f"{ours:.0f} s"}
        table.append(row | {"TRL": f"{theirs:.0f} s, micro-batch {size}", "Against TRL": f"{theirs / ours:.2f}x"})
    print_table(table, "torch", "transformers", "trl")


def _peak_of_preparing(manifest: Path) -> int:
    subprocess.run([sys.executable, "-m", "trainmaster", "prepare", manifest], check=True, stdout=sys.stderr)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss


def memory(folder: Path) -> None:
    """Of the largest process. The pictures are noise, which no format makes small."""
    from PIL import Image

    table = []
    for count in (1_000, 10_000):
        rows = write_charts(own := folder / f"memory-{count}", "train", count, 1)
        for picture in (own / "pictures").iterdir():
            Image.frombytes("RGB", (256, 256), os.urandom(3 << 16)).save(picture, compress_level=0)
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            peak = fresh.apply(_peak_of_preparing, (write_manifest(own, spec_for(rows, 1)),))
        size = sum(each.stat().st_size for each in (own / "pictures").iterdir())
        table.append(
            {"Images": f"{count:,}", "Their files": f"{size >> 20:,} MiB", "Peak memory": f"{peak >> 10:,} MiB"}
        )
    print_table(table, "pillow")


def main(only: Annotated[str | None, typer.Option(help="speed or memory.")] = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for part in (each for each in (speed, memory) if only in (None, each.__name__)):
            part(Path(folder))


if __name__ == "__main__":
    typer.run(main)
