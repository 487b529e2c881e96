"""What is tried: each fast path and each kind of job, as a spec on a tiny model."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from trainmaster.api.base import Json
from trainmaster_trainer.tools.doctor import comparisons, inputs
from trainmaster_trainer.tools.doctor.check import Check
from trainmaster_trainer.tools.doctor.comparisons import Finding
from trainmaster_trainer.tools.doctor.inputs import Inputs
from trainmaster_trainer.tools.doctor.jobs import JobFailed, OutOfTime, Workplace, merged

_UNCOMPILED = "Try training.compile: false, then training.packing: false."
_REPORT = "Do not train this kind of job here, and attach the output of `doctor -o json` to a bug report."
_LONG = 32_768  # a length-by-length mask would take gigabytes
_SPEED = {
    "task": "pretrain",
    "model": {
        "preset": "llama3.2-1b",
        # Cut down until it fits any card.
        "config": {"hidden_size": 2048, "num_hidden_layers": 4, "vocab_size": 32_768}
        | {"initializer_range": 0.02, "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 0},
    },
    "data": {"mock": True},
    "training": {"maxSteps": 10, "globalBatchSize": 16, "sequenceLength": 2048},
}


@dataclass(frozen=True)
class Trial:
    name: str
    change: str  # what to do if it fails
    spec: Json = field(default_factory=dict)
    inputs: Inputs = field(default_factory=Inputs)
    compare: Callable[[Workplace, Inputs, Json], Finding] = comparisons.gradients
    obstacle: str | None = None
    is_timed: bool = False  # it must have the machine to itself

    def check(self, place: Workplace) -> Check:
        if self.obstacle:
            return Check.skipped(self.name, self.obstacle)
        try:
            finding = self.compare(place, self.inputs, self.spec)
        except JobFailed as failure:
            return Check.of(self.name, False, str(failure), self.change)
        except OutOfTime:
            return Check.unfinished(self.name)
        except Exception as error:  # a broken output or library must not cost the other trials
            problem = f"It could not be compared with its reference ({type(error).__name__}: {str(error)[:300]})."
            return Check.of(self.name, False, problem, _REPORT)
        return Check.of(self.name, finding.holds, finding.text, self.change, finding.figures)


def _eager(**training: object) -> Json:
    return {"training": {"compile": False} | training}


def _on(gpus: int, **parallelism: object) -> Json:
    return {"resources": {"gpu": {"perNode": gpus}}, "parallelism": parallelism}


def trials(gpus: int, has_fp8: bool) -> Iterator[Trial]:
    """The most basic first, in case time runs out. A trial is compiled, as jobs are by default, unless it says not."""
    no_fp8, alone = None if has_fp8 else "This card has no FP8.", None if gpus > 1 else "It needs two GPUs."
    yield Trial("plain path", "Have the card and its driver checked.", _eager(packing=False))
    yield Trial("packing", "Set training.packing to false.", _eager(packing=True, sharePrefixes=False))
    yield Trial("shared prefixes", "Set training.sharePrefixes to false.", _eager(sharePrefixes=True))
    recomputed = {"training": {"compile": True, "activationCheckpointing": "full"}}
    yield Trial("compilation", "Set training.compile to false.", recomputed)
    yield Trial("all GPUs", "See the NCCL check.", _eager() | _on(gpus, tensor=1), obstacle=alone)
    yield Trial(
        "save and resume", "Set checkpoints.background to false.", _eager(), compare=comparisons.overlapping_save
    )
    yield Trial("generation", "Leave evaluation.generate out.", _eager(), compare=comparisons.greedy_answers)
    yield from _kinds_of_job(alone)
    yield from _kinds_of_model()
    yield Trial("tensor parallelism", "Set parallelism.tensor to 1.", _on(2, tensor=2), obstacle=alone)
    yield from _for_large_models(alone)
    yield Trial("FP8", "Leave training.precision out.", {"training": {"precision": "fp8-mixed"}}, obstacle=no_fp8)
    yield from _megatron(no_fp8, alone)
    advice = "Check with nvidia-smi that nothing else uses the card, and that it is not throttled."
    yield Trial("speed and memory", advice, _SPEED, compare=comparisons.speed_and_memory, is_timed=True)


def _kinds_of_job(alone: str | None) -> Iterator[Trial]:
    adapted, quantized = Inputs(adapter=inputs.linear_adapter), {"lora": {"quantize": "nf4"}}
    yield Trial("LoRA", _UNCOMPILED, inputs=adapted)
    yield Trial("QLoRA", "Leave lora.quantize out.", quantized, adapted)
    sharded = quantized | _eager() | _on(2, tensor=1, replicate=1)
    yield Trial("QLoRA, two GPUs", "Use one GPU, or leave lora.quantize out.", sharded, adapted, obstacle=alone)
    yield Trial("DPO", _UNCOMPILED, {"task": "preference", "preference": {"beta": 0.1}}, Inputs(rows=inputs.pairs))
    kto = {"task": "preference", "preference": {"loss": "kto", "beta": 0.1, "desirableWeight": 1}}
    yield Trial("KTO", _UNCOMPILED, kto, Inputs(columns_for="kto"))
    yield Trial("reward model", _UNCOMPILED, {"task": "reward"}, Inputs(inputs.scorer, rows=inputs.pairs))
    in_parts = {"task": "embed", "training": {"microBatchSize": 1}}
    yield Trial("embeddings", _UNCOMPILED, in_parts, Inputs(columns_for="embed"))
    yield Trial("DoRA", "Leave lora.variant out.", inputs=Inputs(adapter=inputs.dora_adapter))
    yield Trial("GRPO", _REPORT, _eager(), adapted, comparisons.rollouts)
    yield Trial("sweep and evaluate", _REPORT, _eager(), adapted, comparisons.sweep_and_scores)
    copies = inputs.copies_for_several_chunks()
    one_micro_batch = {"training": {"microBatchSize": copies * inputs.ROWS, "sharePrefixes": False}}
    yield Trial("chunked loss", _UNCOMPILED, one_micro_batch, Inputs(inputs.large_vocabulary, copies=copies))


def long_sequence(length: int) -> Trial:
    return Trial(
        "window, long sequence",
        _REPORT,
        {
            "task": "pretrain",
            "training": {"sequenceLength": length},
            "model": {"config": {"max_position_embeddings": length}},
        },
        Inputs(inputs.one_sliding_layer, rows=partial(inputs.document, length)),
        comparisons.gradients_and_memory,
    )


def _kinds_of_model() -> Iterator[Trial]:
    yield Trial("experts", _UNCOMPILED, inputs=Inputs(inputs.experts))
    adapted = Inputs(inputs.cancelling_experts, inputs.expert_adapter)
    yield Trial(
        "LoRA on experts", "Leave experts out of lora.targetModules.", {"lora": {"alsoTrain": ["gate"]}}, adapted
    )
    yield Trial("sliding window", _UNCOMPILED, inputs=Inputs(inputs.gemma3))
    yield Trial("images", _UNCOMPILED, inputs=Inputs(inputs.gemma3_with_tower, rows=inputs.with_pictures))
    yield long_sequence(_LONG)
    yield Trial("heads of 512", _UNCOMPILED, inputs=Inputs(inputs.gemma4))
    yield Trial("heads of 192/128", _UNCOMPILED, inputs=Inputs(inputs.deepseek))


def _for_large_models(alone: str | None) -> Iterator[Trial]:
    spread = _on(2, expert=2) | {"training": {"activationCheckpointing": "full"}}
    yield Trial("expert parallelism", "Set parallelism.expert to 1.", spread, Inputs(inputs.experts), obstacle=alone)
    yield Trial("context parallelism", "Set parallelism.context to 1.", _on(2, context=2, tensor=1), obstacle=alone)
    offloaded = {
        "training": {"activationCheckpointing": "offloaded", "microBatchSize": 8 * inputs.ROWS, "sharePrefixes": False}
    }
    yield Trial("offloaded activations", "Set training.activationCheckpointing to full.", offloaded, Inputs(copies=8))
    steps = partial(Trial, compare=comparisons.overlapping_save)
    yield steps("offloaded optimizer", "Set optimizer.offload to false.", _eager() | {"optimizer": {"offload": True}})
    yield steps("8-bit AdamW", "Leave optimizer.name out.", {"optimizer": {"name": "adamw8bit"}})
    muon = {"optimizer": {"name": "muon", "learningRate": 1e-4}}
    yield steps("Muon", "Leave optimizer.name out.", _eager() | muon)


def _megatron(no_fp8: str | None, alone: str | None) -> Iterator[Trial]:
    absent = None if importlib.util.find_spec("megatron") else "megatron-core is not installed."
    has_engine = importlib.util.find_spec("transformer_engine") is not None
    no_engine = absent or (None if has_engine else "Transformer Engine is not installed.")
    spec, advice = _eager() | _on(1, engine="megatron"), "Set parallelism.engine to fsdp2."
    yield Trial("Transformer Engine" if has_engine else "Megatron", advice, spec, obstacle=absent)
    yield Trial("Megatron, tensor", advice, merged(spec, _on(2, tensor=2)), obstacle=absent or alone)
    yield Trial("Transformer Engine, FP8", advice, spec | _eager(precision="fp8-mixed"), obstacle=no_engine or no_fp8)
