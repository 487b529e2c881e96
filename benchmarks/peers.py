"""What users would pick instead, each clipping its gradients and checking its loss. Each runs in a new process."""

import copy
import math
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.common import read_rows
from benchmarks.squad_rows import squad_prompt
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster.planning.environment import tuning_variables
from trainmaster.planning.plan import Planner
from trainmaster.planning.presets import PRESETS

Result = TypeVar("Result")
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WARM_UP_STEPS = 3 if ON_GPU else 2  # the second step still grows the heap, beside the optimizer's new state


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    peak_bytes: int


def run_peer(peer: Callable[..., Result], spec: Spec, settings: Json) -> Result:
    """In a new process, with the allocator's variables that our own ranks get."""
    quiet = {"initializer": partial(os.dup2, 2, 1), "mp_context": multiprocessing.get_context("spawn")}
    variables = tuning_variables(spec, Planner.of(spec).verdict().plan) | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with mock.patch.dict(os.environ, variables), ProcessPoolExecutor(1, **quiet) as process:
        return process.submit(peer, spec, **settings).result()


def fewest_seconds(peer: Callable[..., float], stated: Json, micro_batches: tuple[int, ...]) -> tuple[float, int]:
    """For a peer that trains the whole job: its best time, and the micro-batch size of that."""
    spec = Spec.model_validate(stated | {"output": {"location": "unused"}})
    return min((run_peer(peer, spec, {"micro_batch": size}), size) for size in micro_batches)


def rows_file(spec: Spec) -> Path:
    assert spec.data.train
    return Path(spec.data.train[0].source)


def _speed(marks: list[tuple[float, float]]) -> Speed:
    """From the time and the count of real tokens at each step's end."""
    (start, before), (end, after) = marks[WARM_UP_STEPS - 1], marks[-1]
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return Speed((after - before) / (end - start), peak)


def _model(spec: Spec, dtype: torch.dtype) -> Any:
    if spec.model.source:
        return transformers.AutoModelForCausalLM.from_pretrained(spec.model.source.removeprefix("hf://"), dtype=dtype)
    config = transformers.AutoConfig.for_model(**PRESETS[spec.model.preset].config | spec.model.config)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def plain_loop(spec: Spec, micro_batch: int, liger: bool = False, recompute: bool = False) -> Speed:
    """transformers with FSDP2 and fused AdamW; for an adapter, PEFT on a frozen bf16 model."""
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    short = torch.bfloat16 if ON_GPU else torch.float32
    model, training = _model(spec, short if spec.lora else torch.float32).train(), spec.training
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if spec.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=spec.lora.rank, target_modules="all-linear"))
    else:
        dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        for part in (*(model.model.layers if hasattr(model, "model") else model.transformer.h), model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(short, torch.float32), reshard_after_forward=False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, marks = torch.optim.AdamW(trained, lr=1e-5, fused=True), []
    shape = training.global_batch_size, training.sequence_length
    for step in range(1, training.max_steps + 1):
        total = 0
        for tokens in (batches := torch.randint(model.config.vocab_size, shape, device=DEVICE).split(micro_batch)):
            with torch.autocast(DEVICE, short, enabled=ON_GPU and bool(spec.lora)):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss / len(batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert math.isfinite(total)
        marks.append((time.perf_counter(), step * math.prod(shape)))
    return _speed(marks)


def trl_trainer(spec: Spec, micro_batch: int, batch: int | None = None, **settings: Any) -> Speed:
    """`batch`: for packing, which makes TRL count packs and not rows."""
    import datasets
    import trl

    rows = read_rows(Path(spec.data.train[0].source))
    if "context" in rows[0]:
        rows = [{"prompt": squad_prompt(row), "completion": f" {row['answers']['text'][0]}"} for row in rows]
    configure, trainer = (trl.DPOConfig, trl.DPOTrainer) if "chosen" in rows[0] else (trl.SFTConfig, trl.SFTTrainer)
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: Json, **__: Any) -> None:
            if "loss" in logs:
                marks.append((time.perf_counter(), logs["num_tokens"]))

    model = _model(spec, torch.float32)
    if attention := settings.pop("attention", None):
        model.set_attn_implementation(attention)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        (spec.model.tokenizer or spec.model.source).removeprefix("hf://")
    )
    tokenizer.chat_template = spec.data.chat_template or tokenizer.chat_template
    with tempfile.TemporaryDirectory() as folder:
        config = configure(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=max(1, (batch or spec.training.global_batch_size) // micro_batch),
            max_steps=spec.training.max_steps,
            max_length=spec.training.sequence_length,
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        examples = datasets.Dataset.from_list(rows)
        reference = {"ref_model": copy.deepcopy(model)} if "chosen" in rows[0] else {}
        trainer(
            model, args=config, train_dataset=examples, processing_class=tokenizer, callbacks=[Clock()], **reference
        ).train()
    return _speed(marks)
