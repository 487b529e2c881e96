"""The planner's memory estimate beside the peak of torch's allocator. It runs on the null GPU, or on a real one."""

import math
import multiprocessing
import os
from dataclasses import dataclass, field
from typing import Annotated

import typer

from benchmarks import one_rank
from benchmarks.common import print_table
from tests.support.jobs import job, merged, prompt_learning
from trainmaster.api.base import Json
from trainmaster.planning.environment import tuning_variables
from trainmaster.planning.plan import Planner


@dataclass(frozen=True)
class Case:
    preset: str  # or a hub model that the planner knows
    task: str
    ranks: int
    length: int
    micro: int = 1
    micro_batches: int = 2
    recomputation: str = "none"
    parallelism: Json = field(default_factory=dict)
    precision: str = "bf16-mixed"
    compiled: bool = True
    shared: bool = False
    optimizer: Json = field(default_factory=dict)
    batch: int | None = None  # if given, the layout and the micro-batches are planned
    card: str = "h100-sxm"  # for that

    def planner(self) -> Planner:
        layout = {"engine": "fsdp2", "tensor": 1, "pipeline": 1, "context": 1, "expert": 1} | self.parallelism
        layout = ({"keepGathered": False} if layout["engine"] == "fsdp2" else {}) | layout
        tasks = {"pretrain": {"task": "pretrain"}, "sft": {}, "lora": {"lora": {}}, "prompts": prompt_learning()}
        tasks["qlora"] = {"lora": {"rank": 8, "quantize": "nf4"}}
        tasks["lora on experts"] = {"lora": {"rank": 8, "targetModules": ["all-linear", "experts"]}}
        settings = {
            "model": {"source": f"hf://{self.preset}"}
            if "/" in self.preset
            else {"source": None, "preset": self.preset},
            "resources": {"nodes": max(1, self.ranks // 8), "gpu": {"perNode": min(8, self.ranks)}},
            "parallelism": layout,
            "optimizer": self.optimizer,
            "training": {
                "sequenceLength": self.length,
                "microBatchSize": self.micro,
                "globalBatchSize": self.micro
                * self.micro_batches
                * self.ranks
                // layout["tensor"]
                // layout["pipeline"]
                // layout["context"],
                "activationCheckpointing": self.recomputation,
                "precision": self.precision,
                "compile": self.compiled,
                "sharePrefixes": self.shared,
            },
        }
        if self.batch:
            training = {"sequenceLength": self.length, "globalBatchSize": self.batch, "sharePrefixes": self.shared}
            settings |= {"parallelism": {}, "training": training}
            settings["resources"]["gpu"]["type"] = self.card
        settings["model"] |= {"init": "pretrained"} if self.task == "prompts" else {}
        return Planner.of(job(**merged(settings, tasks[self.task])).spec)


MEGATRON = {"engine": "megatron"}
CASES = [
    Case("llama3-8b", "sft", 8, 4096),
    Case("llama3-8b", "sft", 2, 1024, recomputation="full"),
    Case("llama3-8b", "pretrain", 8, 8192, recomputation="selective"),
    Case("llama3-70b", "sft", 64, 4096, micro_batches=1, recomputation="full"),
    Case("llama3-8b", "lora", 1, 4096, micro_batches=1),
    Case("llama3-70b", "lora", 8, 4096, micro_batches=1, recomputation="full"),
    Case("llama3.2-1b", "sft", 1, 2048, micro=4, parallelism={"keepGathered": True}),
    Case("llama3.2-1b", "pretrain", 4, 2048, precision="fp32", parallelism={"replicate": 2}),
    Case("qwen2.5-7b", "pretrain", 8, 4096, parallelism={"tensor": 2}),
    Case("gpt-124m", "pretrain", 1, 1024, micro=16),
    Case("gpt-124m", "prompts", 1, 1024, micro=8, precision="fp16-mixed"),
    Case("bert-110m", "pretrain", 2, 512, micro=32),
    Case("llama3-8b", "pretrain", 8, 4096, parallelism=MEGATRON | {"tensor": 2}),
    Case("llama3-8b", "sft", 8, 4096, micro_batches=4, recomputation="full", parallelism=MEGATRON | {"pipeline": 4}),
    Case(
        "qwen2.5-7b",
        "pretrain",
        8,
        4096,
        recomputation="selective",
        parallelism=MEGATRON | {"tensor": 2, "pipeline": 2},
    ),
    Case("gpt-124m", "pretrain", 2, 1024, micro=16, parallelism=MEGATRON),
    Case("bert-110m", "pretrain", 2, 512, micro=32, parallelism=MEGATRON),
    Case("llama3-8b", "pretrain", 8, 4096, precision="fp8-mixed"),
    Case("llama3-8b", "sft", 8, 2048, compiled=False),
    Case("llama3-8b", "lora", 1, 4096, micro_batches=1, compiled=False),
    Case("llama3-8b", "sft", 8, 4096, precision="fp8-mixed"),
    Case("llama3-8b", "sft", 8, 1024, micro=2, parallelism={"keepGathered": True}),
    Case("llama3-8b", "lora", 1, 4096, micro_batches=1, shared=True),
    Case("llama3-8b", "qlora", 1, 2048, micro=2, micro_batches=1, recomputation="full"),
    Case("llama3-70b", "qlora", 1, 2048, micro=2, micro_batches=1, recomputation="full"),
    Case("llama3-70b", "qlora", 2, 2048, micro_batches=1, recomputation="full"),
    Case("Qwen/Qwen3-30B-A3B", "lora", 1, 2048, micro_batches=1),
    Case("Qwen/Qwen3-30B-A3B", "qlora", 1, 2048, micro_batches=1, recomputation="full"),
    Case("Qwen/Qwen3-30B-A3B", "sft", 8, 4096, recomputation="full"),
    Case("openai/gpt-oss-20b", "lora", 1, 2048, micro_batches=1, recomputation="full"),
    Case("openai/gpt-oss-20b", "sft", 8, 2048, micro_batches=1),
    Case("Qwen/Qwen3-30B-A3B", "lora on experts", 1, 2048, micro_batches=1),
    Case("Qwen/Qwen3-30B-A3B", "sft", 8, 4096, micro=2, recomputation="selective", parallelism={"expert": 8}),
    Case("openai/gpt-oss-120b", "lora", 8, 2048, micro=2, recomputation="full", parallelism={"expert": 8}),
    Case("mistralai/Mixtral-8x7B-v0.1", "sft", 32, 4096, parallelism={"expert": 4}),
    Case("meta-llama/Llama-3.1-8B", "sft", 8, 131072, recomputation="full", parallelism={"context": 4}),
    Case("meta-llama/Llama-3.1-8B", "lora", 1, 131072, micro_batches=1, recomputation="offloaded"),
    Case("llama3-8b", "sft", 1, 4096, recomputation="full", optimizer={"offload": True}),
    Case("llama3-8b", "sft", 2, 4096, recomputation="full", optimizer={"name": "muon"}),
    Case("llama3-8b", "sft", 2, 4096, recomputation="full", optimizer={"name": "adamw8bit"}),
]
QWEN_MOE, LLAMA = "Qwen/Qwen3-30B-A3B", "meta-llama/Llama-3.1-8B"
# The planner lays these out, and no constant was fitted to them.
CASES += [
    Case(QWEN_MOE, "sft", 8, 4096, batch=32),
    Case("openai/gpt-oss-120b", "lora", 8, 4096, batch=32),
    Case(LLAMA, "sft", 8, 131072, batch=8),
    Case("llama3-8b", "sft", 1, 4096, batch=8),
    Case(QWEN_MOE, "pretrain", 16, 8192, batch=64),
    Case(QWEN_MOE, "lora on experts", 4, 32768, batch=2),
    Case("mistralai/Mixtral-8x7B-v0.1", "lora", 4, 4096, batch=16, card="a100-40gb"),
    Case("mistralai/Mixtral-8x7B-v0.1", "sft", 16, 2048, batch=128, optimizer={"name": "muon"}),
    Case("openai/gpt-oss-20b", "sft", 8, 2048, batch=64),
    Case("openai/gpt-oss-120b", "qlora", 2, 2048, batch=8),
    Case("Qwen/Qwen3-32B", "lora", 8, 32768, batch=4),
    Case("Qwen/Qwen2.5-14B", "sft", 8, 65536, batch=2),
    Case("Qwen/Qwen3-8B", "sft", 1, 262144, batch=1, card="h200"),
    Case("Qwen/Qwen3-4B", "sft", 1, 2048, batch=16, card="l40s"),
    Case("Qwen/Qwen3-4B", "sft", 1, 8192, batch=4, optimizer={"name": "adamw8bit"}),
]


def measure(case: Case) -> one_rank.Peaks:
    """On the fullest rank."""
    planner = case.planner()
    spec, plan = planner.spec, planner.verdict().plan
    os.environ.update(tuning_variables(spec, plan))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        ranks = {0, case.ranks - 1} if plan.pipeline > 1 else {0}
        return max((fresh.apply(one_rank.peaks, (spec, plan, rank)) for rank in ranks), key=lambda each: each.allocated)


def compare(case: Case, peaks: one_rank.Peaks) -> Json:
    plan = case.planner().verdict().plan
    # No allocator sees what CUDA and NCCL take for themselves.
    allocated = sum(plan.memory_bytes.model_dump(exclude={"context"}).values())
    degrees = {key: plan.to_json()[key] for key in ("tensor", "pipeline", "context", "expert", "replicate")}
    layout = "".join(f", {key} {value}" for key, value in degrees.items() if value > 1)
    layout += ", keepGathered" * plan.keep_gathered + ", offloaded optimizer" * plan.offload_optimizer
    count = math.ceil(case.planner().spec.training.global_batch_size / plan.data_parallel / plan.micro_batch_size)
    row = {
        "Model": case.preset,
        "Task": f"{case.task}, {case.precision.removesuffix('-mixed')}{'' if case.compiled else ', uncompiled'}"
        + ", shared prefixes" * case.shared
        + (f", {case.optimizer['name']}" if "name" in case.optimizer else ""),
        "Layout": f"{plan.engine} on {case.ranks}{f' {case.card}' if case.batch else ''}{layout}",
        "Micro-batches": f"{count} of {plan.micro_batch_size} x {case.length}",
        "Recomputed": plan.activation_checkpointing,
        "Allocated": f"{peaks.allocated / 2**30:.2f} GiB",
        "Estimate": f"{allocated / peaks.allocated - 1:+.1%}",
        "Reserved": f"{peaks.reserved / 2**30:.2f} GiB",
        "Its estimate": f"{(plan.reserved_bytes - plan.memory_bytes.context) / peaks.reserved - 1:+.1%}",
    }
    typer.echo(f"{row} {peaks}", err=True)
    return row


def main(
    numbers: Annotated[list[int] | None, typer.Argument(help="Of the cases to run. Default: all.")] = None,
) -> None:
    cases = [CASES[number] for number in numbers] if numbers else CASES
    print_table([compare(case, measure(case)) for case in cases], "torch", "megatron-core")


if __name__ == "__main__":
    typer.run(main)
