"""The product, through `trainmaster run`, beside its peers. Without a GPU the GPU workloads run at toy size."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.common import print_table, train
from benchmarks.peers import ON_GPU, WARM_UP_STEPS, Speed, plain_loop, run_peer, trl_trainer
from tests.null_gpu.cards import is_active
from tests.support.jobs import merged
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster.planning.known_models import KNOWN_MODELS

TOKENIZER = "hf://openai-community/gpt2"  # Llama's is gated; any whose ids fit will do for random weights
TOY = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 50257,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
QWEN3_30B = next(config for pattern, config in KNOWN_MODELS.items() if "Qwen3-30B-A3B" in pattern)
PUBLISHED = {"experts": "NeMo AutoModel publishes 12,040 tokens/s for each of 8 H100s, with routing forced even."}
Peer = tuple[str, Callable[..., Speed], list[Json]]  # the fastest of its settings counts


def workload(preset: str, length: int, batch: int, config: Json | None = None, **more: object) -> Json:
    toy = TOY | ({"intermediate_size": 448, "num_key_value_heads": 1} if preset.startswith("llama") else {})
    sizes = {"maxSteps": 20, "sequenceLength": length, "globalBatchSize": batch}
    spec = {
        "task": "pretrain",
        "model": {"preset": preset, "config": (config or {}) | ({} if ON_GPU else toy)},
        "data": {"mock": True},
        "resources": {"gpu": {"perNode": 1}} if ON_GPU else {},
        "training": sizes if ON_GPU else {"maxSteps": 4, "sequenceLength": 256, "globalBatchSize": 2},
        "checkpoints": {"enabled": False},
    }
    return merged(spec, more)


def micro_batches(*sizes: int, **settings: object) -> list[Json]:
    return [{"micro_batch": size} | settings for size in (sizes if ON_GPU else [2])]


def contests(
    squad: Path, text: Path | None, tokenizer: str, folder: Path
) -> Iterator[tuple[str, dict[str, Json], list[Peer]]]:
    """For each workload, the product's entries and the peers."""
    wide = workload("llama3-8b", 2048, 32, {"num_hidden_layers": 8})
    if text:
        real = {"data": {"mock": None, "train": [{"source": str(text)}]}, "model": {"tokenizer": tokenizer}}
        wide = merged(wide, real | {"training": {"maxSteps": 200}})
    fp8 = {"Trainmaster, fp8-mixed": merged(wide, {"training": {"precision": "fp8-mixed"}})} if ON_GPU else {}
    liger: list[Peer] = [("the same with Liger", plain_loop, micro_batches(4, 8, liger=True))] if ON_GPU else []
    yield "pretrain", {"Trainmaster": wide} | fp8, [("transformers, FSDP2", plain_loop, micro_batches(2, 4)), *liger]

    tries = micro_batches(1, liger=ON_GPU) + (micro_batches(4, liger=True, recompute=True) if ON_GPU else [])
    lora = workload("llama3-8b", 4096, 32, lora={"rank": 16}, training={"maxSteps": 7} if ON_GPU else {})  # 10 s each
    yield "lora", {"Trainmaster": lora}, [("PEFT", plain_loop, tries)]

    rows = {"task": "sft", "data": {"mock": None, "train": [{"source": str(squad)}]}}
    lean = {"gradient_checkpointing": False, "use_liger_kernel": ON_GPU}
    tries = micro_batches(16, 64, **lean)
    tries += micro_batches(64, padding_free=True, attention="flash_attention_2", **lean) if ON_GPU else []
    defaults: Peer = ("TRL, defaults", trl_trainer, micro_batches(8))
    sft = workload("llama3.2-1b", 1024, 64, model={"tokenizer": tokenizer}, **rows)
    yield "sft", {"Trainmaster": sft}, [defaults, ("TRL, best", trl_trainer, tries)]

    gpt = workload("gpt-124m", 1024, 512, dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0))
    yield "gpt", {f"Trainmaster, {name}": gpt | {"parallelism": {"engine": name}} for name in ("fsdp2", "megatron")}, []

    # At full size on eight GPUs. On fewer, each holds as much of a model with fewer layers.
    gpus = min(8, torch.cuda.device_count())
    spread = {"resources": {"gpu": {"perNode": gpus}} if ON_GPU else {"nodes": 2}}
    small = {} if ON_GPU else TOY | {"num_experts": 8, "moe_intermediate_size": 32}
    (folder / "config.json").write_text(json.dumps(QWEN3_30B | {"num_hidden_layers": 6 * gpus} | small))
    mixture = workload("llama3-8b", 4096, 32 * gpus, **spread)
    mixture["model"] = {"source": str(folder), "init": "random", "tokenizer": tokenizer}
    layouts = {"Trainmaster": {} if ON_GPU else {"expert": 2}} | (
        {} if gpus == 1 else {"Trainmaster, expert 1": {"expert": 1}}
    )
    yield "experts", {label: mixture | {"parallelism": layout} for label, layout in layouts.items()}, []

    deep = {"num_hidden_layers": 4 * gpus, "max_position_embeddings": 131_072}
    long = workload("llama3-8b", 131_072, 1, deep, **spread, training={"maxSteps": 7} if ON_GPU else {})
    yield "long", {"Trainmaster": long | ({} if ON_GPU else {"parallelism": {"context": 2}})}, []


def product(spec: Json) -> tuple[Speed, Json]:
    with tempfile.TemporaryDirectory() as folder:
        lines = train(Path(folder), spec)[WARM_UP_STEPS:]
        record = json.loads(Path(folder, "output/run.json").read_text())
    rate = sum(line["tokens"] for line in lines) / sum(line["seconds"] for line in lines)
    rate /= record["plan"]["gpus"] or 1
    return Speed(rate, record["progress"]["peakMemoryBytes"]), record


def tried(peer: Callable[..., Speed], spec: Spec, settings: Json) -> Speed:
    try:
        return run_peer(peer, spec, settings)
    except (torch.OutOfMemoryError, ImportError) as error:
        print(f"{settings} did not run: {error}", file=sys.stderr)
        return Speed(0, 0)


def main(
    squad: Annotated[Path, typer.Argument(help="SQuAD rows as JSON Lines.")],
    only: Annotated[list[str] | None, typer.Option(help="pretrain, lora, sft, gpt, experts or long.")] = None,
    text: Annotated[Path | None, typer.Option(help="Pre-train on this for 200 steps, to compare FP8's loss.")] = None,
    tokenizer: Annotated[str, typer.Option(help="hf://org/name, or a folder.")] = TOKENIZER,
) -> None:
    table, scratch = [], tempfile.TemporaryDirectory()
    for name, entries, peers in contests(squad.resolve(), text and text.resolve(), tokenizer, Path(scratch.name)):
        if only and name not in only:
            continue
        results = []
        for label, spec in entries.items():
            speed, record = product(spec)
            progress = record["progress"]
            results.append((label, speed, f"micro_batch {record['plan']['microBatchSize']}; loss {progress['loss']}"))
        for label, peer, tries in peers:
            typed = Spec.model_validate(spec | {"output": {"location": "unused"}})
            speed, best = max(
                ((tried(peer, typed, each), each) for each in tries),
                key=lambda pair: pair[0].tokens_per_second,
            )
            results.append(
                (
                    label,
                    speed,
                    ", ".join(
                        f"{key} {value}" for key, value in best.items() if value or key == "gradient_checkpointing"
                    ),
                )
            )
        # All do the same arithmetic for each real token.
        mfu_per_rate = progress.get("mfu", 0) / progress["tokensPerSecond"] * (record["plan"]["gpus"] or 1)
        for label, speed, settings in results:
            row = {"Workload": name if ON_GPU else f"{name}, toy size", "Trainer": label}
            row |= {"Tokens/s for each GPU" if ON_GPU else "Tokens/s": f"{speed.tokens_per_second:,.0f}"}
            row |= {"MFU": f"{mfu_per_rate * speed.tokens_per_second:.0%}"} if mfu_per_rate else {}
            table.append(row | {"Peak memory": f"{speed.peak_bytes / 2**30:.1f} GiB", "Settings": settings})
    print_table(table, "torch", "transformers", "peft", "trl", *(["liger-kernel"] if ON_GPU else []))
    print(*(text for name, text in PUBLISHED.items() if not only or name in only))
    if ON_GPU:
        print("On the null GPU, so these are no speeds." if is_active() else torch.cuda.get_device_name())


if __name__ == "__main__":
    typer.run(main)
