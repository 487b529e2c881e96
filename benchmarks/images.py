"""Images: what the example learns, speed beside TRL, and preparation's memory: python -m benchmarks.images"""

import json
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

from benchmarks.common import print_table, read_rows, train, write_manifest, write_rows
from benchmarks.peers import fewest_seconds, rows_file
from tests.support.paths import ROOT
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec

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


def trl_seconds(spec: Spec, micro_batch: int) -> float:
    """With the tower frozen, and adapters on the same layers."""
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from PIL import Image

    file, epochs = rows_file(spec), spec.training.epochs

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
        spec = spec_for(write_charts(folder, f"speed-{number}", images, questions), epochs)
        (own := folder / f"run-{number}").mkdir()
        ours = sum(line["seconds"] for line in train(own, spec))
        theirs, size = fewest_seconds(trl_seconds, spec, (1, 4))
        row = {"Workload": name, "Rows trained": images * questions * epochs, "Trainmaster": f"{ours:.0f} s"}
        table.append(row | {"TRL": f"{theirs:.0f} s, micro-batch {size}", "Against TRL": f"{theirs / ours:.2f}x"})
    print_table(table, "torch", "transformers", "trl")


def _plain_answers(adapter: Path, rows: list[Json], folder: Path) -> list[str]:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    model, processor = (
        peft.PeftModel.from_pretrained(base, adapter),
        transformers.AutoProcessor.from_pretrained(adapter),
    )
    answers = []
    for row in rows:
        parts = [{"type": "image", "path": str(folder / row["image"])}, {"type": "text", "text": row["prompt"]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        written = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(written, skip_special_tokens=True).strip())
    return answers


def score_example(folder: Path, output: Path) -> None:
    """Also with each chart's questions asked of the next chart, and by plain transformers."""
    rows, spec = read_rows(folder / "validation.jsonl"), spec_for(folder, 1)
    moved = [row | {"image": rows[(number + 4) % len(rows)]["image"]} for number, row in enumerate(rows)]
    spec = {"task": "evaluate", "model": spec["model"], "lora": {"from": str(output / "adapter")}}
    spec |= {"data": {"validation": [{"source": write_rows(folder / "shuffled.jsonl", moved)}]}}
    manifest = write_manifest(folder / "shuffled", spec | {"evaluation": {"generate": {"maxNewTokens": 8}}})
    subprocess.run([sys.executable, "-m", "trainmaster", "run", manifest], check=True, stdout=sys.stderr)
    own, shuffled = (
        json.loads((each / "evaluation.json").read_text()) for each in (output, folder / "shuffled/output")
    )
    samples, change = own["samples"][:24], own["change"]["exactMatch"]
    plain = _plain_answers(output / "adapter", rows[: len(samples)], folder)
    row = {"Before": own["before"]["exactMatch"], "After": own["after"]["exactMatch"]}
    row |= {"Gain": f"{change['low']:.1f} to {change['high']:.1f}", "Shuffled": shuffled["after"]["exactMatch"]}
    same = sum(each["after"] == answer for each, answer in zip(samples, plain, strict=True))
    print_table([row | {"Same answer from transformers": f"{same} of {len(plain)}"}], "torch", "transformers")


def learning(folder: Path) -> None:
    subprocess.run([sys.executable, ROOT / "examples/images/charts.py", "runs/charts"], check=True, cwd=folder)
    command = [sys.executable, "-m", "trainmaster", "run", ROOT / "examples/images/job.yaml"]
    subprocess.run(command, check=True, cwd=folder, stdout=sys.stderr)
    score_example(folder / "runs/charts", folder / "runs/charts-model")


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


def main(only: Annotated[str | None, typer.Option(help="learning, speed or memory.")] = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for part in (each for each in (learning, speed, memory) if only in (None, each.__name__)):
            part(Path(folder))


if __name__ == "__main__":
    typer.run(main)
