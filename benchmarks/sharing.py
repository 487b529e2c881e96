"""Whole runs with shared prefixes, without them, and in TRL: on SmolLM2-135M, or with a GPU at Llama 3.2 1B's size."""

import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import transformers
import typer

from benchmarks.common import print_table, read_rows, train, write_rows
from benchmarks.peers import ON_GPU, WARM_UP_STEPS, Speed, run_peer, trl_trainer
from benchmarks.workloads import PLAIN_TEMPLATE, REWRITING_TEMPLATE, rows_of
from tests.support.jobs import merged, with_faults
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec

MODEL = "hf://HuggingFaceTB/SmolLM2-135M"
# For each workload: rows in a step on a CPU, steps that are timed there, and the template.
WORKLOADS = {
    "dpo": (4, 3, None),
    "system": (8, 2, PLAIN_TEMPLATE),
    "reasoning": (2, 2, REWRITING_TEMPLATE),
    "squad": (8, 3, None),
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


def ours(spec: Json, shared: bool) -> tuple[Speed, float]:
    """Over all steps after the warm-up, as for TRL. With the mean tokens of a row."""
    with tempfile.TemporaryDirectory() as folder:
        timed = with_faults({"*": [["time_reference_scores", f"{folder}/seconds"]]})
        lines = train(Path(folder), merged(spec, {"training": {"sharePrefixes": shared}, "env": timed}))
        peak = json.loads(Path(folder, "output/run.json").read_text())["progress"]["peakMemoryBytes"]
        scoring = sum(read_rows(Path(folder, "seconds"))) if Path(folder, "seconds").exists() else 0
    tokens, seconds = ([line[key] for line in lines] for key in ("tokens", "seconds"))
    per_token = sum(seconds[WARM_UP_STEPS:]) / sum(tokens[WARM_UP_STEPS:]) + scoring / sum(tokens)
    print("ours", tokens, seconds, scoring, 1 / per_token, file=sys.stderr)
    return Speed(1 / per_token, peak), statistics.fmean(tokens) / spec["training"]["globalBatchSize"]


def theirs(spec: Json, settings: Json) -> Speed:
    lean = {"gradient_checkpointing": False, "use_liger_kernel": ON_GPU}
    speed = run_peer(trl_trainer, Spec.model_validate(spec | {"output": {"location": "unused"}}), lean | settings)
    print(settings, speed, file=sys.stderr)
    return speed


def _settings_to_try(spec: Json, row_tokens: float) -> list[Json]:
    tries: list[Json] = [{"micro_batch": size} for size in ((8, 32) if ON_GPU else (1, 4))]
    rows_in_a_pack = spec["training"]["sequenceLength"] // row_tokens
    if spec["task"] == "sft" and rows_in_a_pack > 1:  # its DPO does not pack
        packs = math.ceil(spec["training"]["globalBatchSize"] / rows_in_a_pack)
        tries.append({"micro_batch": packs if ON_GPU else 1, "batch": packs, "packing": True})
    return tries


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
    unshared: Annotated[bool, typer.Option(help="Also measure without shared prefixes.")] = False,
    spare: Annotated[bool, typer.Option(help="Keep a spare process for restarts in place, as by default.")] = True,
) -> None:
    table, loaded = [], transformers.AutoTokenizer.from_pretrained(tokenizer.removeprefix("hf://"))
    for name in only or [name for name in WORKLOADS if unshared or name != "reasoning"]:
        with tempfile.TemporaryDirectory() as folder:
            spec = _spec(name, write_rows(Path(folder, "rows.jsonl"), rows_of(name, squad, loaded)), tokenizer)
            spec |= {} if spare else {"runPolicy": {"restartsInPlace": 0}}
            first, row_tokens = ours(spec, True)
            # TRL trains a chat with reasoning as one sequence, without the earlier turns' reasoning.
            tries = [(theirs(spec, each), each) for each in _settings_to_try(spec, row_tokens) if name != "reasoning"]
            fastest = sorted(tries, key=lambda each: each[0].tokens_per_second)[-1:]
            own, peers = [first], [speed for speed, _ in fastest]
            for _ in range(runs - 1):  # in turns, since a machine's speed drifts
                own.append(ours(spec, True)[0])
                peers += [theirs(spec, settings) for _, settings in fastest]
            rate, text = _median(own)
            row = {"Workload": name, "Trainmaster": text}
            for _, best in fastest:
                peer_rate, peer = _median(peers)
                settings = "packing" if "packing" in best else f"micro-batch {best['micro_batch']}"
                row |= {"TRL": f"{peer}, {settings}", "Against TRL": f"{rate / peer_rate:.2f}x"}
            if unshared:
                plain_rate, plain = _median([ours(spec, False)[0] for _ in range(runs)])
                row |= {"Not shared": plain, "Gain": f"{rate / plain_rate:.2f}x"}
        print(row, file=sys.stderr)
        table.append(row)
    print_table(table, "torch", "transformers", "trl")


if __name__ == "__main__":
    typer.run(main)
