"""Whole steps with shared prefixes, without them, and in TRL: on SmolLM2-135M, or with a GPU at Llama 3.2 1B's size."""

import json
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import transformers
import typer

from benchmarks.common import print_table, read_rows, train, write_rows
from benchmarks.peers import ON_GPU, WARM_UP_STEPS, Speed, trl_trainer
from benchmarks.workloads import PLAIN_TEMPLATE, REWRITING_TEMPLATE, rows_of
from tests.support.jobs import merged, with_faults
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec

MODEL = "hf://HuggingFaceTB/SmolLM2-135M"
# For each workload: rows in a step on a CPU, steps that are timed there, and the template.
WORKLOADS = {
    "dpo": (4, 2, None),
    "system": (8, 2, PLAIN_TEMPLATE),
    "reasoning": (2, 2, REWRITING_TEMPLATE),
    "squad": (8, 2, None),
}


def _spec(name: str, rows: str, tokenizer: str) -> Json:
    batch, steps, template = WORKLOADS[name]
    spec = {
        "task": "preference" if name == "dpo" else "sft",
        "model": {"preset": "llama3.2-1b", "tokenizer": tokenizer} if ON_GPU else {"source": MODEL},
        "data": {
            "train": [{"source": rows}],
            "chatTemplate": template and template.replace("<|im_end|>", "{{ eos_token }}"),
        },
        "resources": {"gpu": {}} if ON_GPU else {},
        "training": {
            "maxSteps": WARM_UP_STEPS + (9 if ON_GPU else steps),
            "globalBatchSize": 32 if ON_GPU else batch,
            "sequenceLength": 1024,
        },
        "checkpoints": {"enabled": False},
    }
    return merged({}, spec)


def ours(spec: Json, shared: bool) -> Speed:
    """Of its fastest whole step, as for TRL: on a CPU the first few still grow the heap."""
    with tempfile.TemporaryDirectory() as folder:
        timed = with_faults({"*": [["time_reference_scores", f"{folder}/seconds"]]})
        lines = train(Path(folder), merged(spec, {"training": {"sharePrefixes": shared}, "env": timed}))
        peak = json.loads(Path(folder, "output/run.json").read_text())["progress"]["peakMemoryBytes"]
        scoring = sum(read_rows(Path(folder, "seconds"))) if Path(folder, "seconds").exists() else 0
    per_token = min(line["seconds"] / line["tokens"] for line in lines[WARM_UP_STEPS:])
    return Speed(1 / (per_token + scoring / sum(line["tokens"] for line in lines)), peak)


def theirs(spec: Json, settings: Json) -> Speed:
    typed = Spec.model_validate(spec | {"output": {"location": "unused"}})
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        speed = process.submit(trl_trainer, typed, **settings).result()
    print(settings, speed, file=sys.stderr)
    return speed


def _median(speeds: list[Speed]) -> tuple[float, str]:
    rates = sorted(speed.tokens_per_second for speed in speeds)
    peak = statistics.median(speed.peak_bytes for speed in speeds) / 2**30
    return statistics.median(
        rates
    ), f"{statistics.median(rates):,.0f} ({rates[0]:,.0f}-{rates[-1]:,.0f}), {peak:.1f} GiB"


def main(
    squad: Annotated[Path, typer.Argument(help="SQuAD rows as JSON Lines.")],
    only: Annotated[list[str] | None, typer.Option(help="dpo, system, reasoning or squad.")] = None,
    tokenizer: Annotated[str, typer.Option(help="hf://org/name, or a folder.")] = MODEL,
    runs: int = 3,
) -> None:
    table, loaded = [], transformers.AutoTokenizer.from_pretrained(tokenizer.removeprefix("hf://"))
    for name in only or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            spec = _spec(name, write_rows(Path(folder, "rows.jsonl"), rows_of(name, squad, loaded)), tokenizer)
            # Without sharing, a step under the system prompt is so long that one suffices.
            slow = merged(spec, {"training": {"maxSteps": 2}}) if name == "system" and not ON_GPU else spec
            pairs = [(ours(spec, True), ours(slow, False)) for _ in range(runs)]
            (rate, shared), (plain_rate, plain) = (_median(list(speeds)) for speeds in zip(*pairs, strict=True))
            row = {"Workload": name, "Shared": shared, "Not shared": plain, "Gain": f"{rate / plain_rate:.2f}x"}
            if name != "reasoning":  # TRL trains such a chat as one sequence, without the earlier turns' reasoning
                lean = {"gradient_checkpointing": False, "use_liger_kernel": ON_GPU}
                tries = [
                    (theirs(slow, each), each)
                    for each in (lean | {"micro_batch": size} for size in ((8, 32) if ON_GPU else (1, 4)))
                ]
                first, best = max(tries, key=lambda each: each[0].tokens_per_second)
                peer_rate, peer = _median([first, *(theirs(slow, best) for _ in range(runs - 1))])
                row |= {"TRL": f"{peer}, micro-batch {best['micro_batch']}", "Against TRL": f"{rate / peer_rate:.2f}x"}
        print(row, file=sys.stderr)
        table.append(row)
    print_table(table, "torch", "transformers", "trl")


if __name__ == "__main__":
    typer.run(main)
