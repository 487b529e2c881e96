"""The engines' rules for splitting a model over ranks. A refusal names the nearest values that would work."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from pydantic.alias_generators import to_camel

from trainmaster.api.placement import Engine
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.architectures import ARCHITECTURES
from trainmaster.planning.gpus import CARDS
from trainmaster.planning.presets import PRESETS
from trainmaster.planning.shapes import Shape

SPLITTABLE = [name for name, architecture in ARCHITECTURES.items() if architecture.is_splittable]
FP8_ALIGNMENT = 16  # of both sizes of a matrix


@dataclass(frozen=True)
class Layout:
    engine: Engine
    tensor: int
    pipeline: int
    virtual_pipeline: int
    context: int
    sequence: bool
    replicate: int
    expert: int = 1  # these ranks also see different examples, so it is no part of `model_ranks`

    @property
    def model_ranks(self) -> int:
        """Ranks that work on the same examples."""
        return self.tensor * self.pipeline * self.context


def _megatron_only(spec: Spec) -> list[str]:
    stated = spec.parallelism
    degrees = {"pipeline": stated.pipeline, "virtualPipeline": stated.virtual_pipeline}
    return [name for name, degree in degrees.items() if (degree or 1) > 1] + (["sequence"] if stated.sequence else [])


def _fsdp2_only(spec: Spec, layout: Layout) -> list[str]:
    stated = {
        "parallelism.expert": layout.expert > 1,
        "optimizer.name": spec.optimizer.name != "adamw",
        "optimizer.offload": spec.optimizer.offload,
        "training.activationCheckpointing": spec.training.activation_checkpointing == "offloaded",
    }
    return [name for name, is_set in stated.items() if is_set]


def stated_layout(spec: Spec) -> Layout:
    stated = spec.parallelism
    engine = stated.engine or ("megatron" if _megatron_only(spec) else "fsdp2")
    tensor = stated.tensor or 1
    return Layout(
        engine=engine,
        tensor=tensor,
        pipeline=stated.pipeline or 1,
        virtual_pipeline=stated.virtual_pipeline or 1,
        context=stated.context or 1,
        sequence=engine == "megatron" and tensor > 1 if stated.sequence is None else stated.sequence,
        replicate=stated.replicate or 1,
        expert=stated.expert or 1,
    )


def _leaves_ranks_idle(spec: Spec, layout: Layout) -> bool:
    """On FSDP2 a remainder costs little if examples differ in length, and less than waiting for a lost node."""
    remainder = spec.training.global_batch_size % (spec.resources.ranks // layout.model_ranks)
    must_be_even = layout.engine == "megatron" or (spec.kind.reads_documents and not spec.resources.min_nodes)
    return remainder > 0 and spec.kind.trains and must_be_even


def layout_works(spec: Spec, layout: Layout, shape: Shape) -> bool:
    problems = (*_conflicts(spec, layout), *_model_conflicts(spec, layout, shape), *_indivisible(spec, layout, shape))
    return not problems and not _leaves_ranks_idle(spec, layout)


def check_model(spec: Spec, shape: Shape | None) -> None:
    for field, problem in _model_conflicts(spec, stated_layout(spec), shape) if shape else ():
        raise Failure(Reason.INVALID_SPEC, f"spec.{field}: {problem}")


def check_layout(spec: Spec, layout: Layout, shape: Shape | None) -> None:
    for field, problem in (*_conflicts(spec, layout), *(_model_conflicts(spec, layout, shape) if shape else ())):
        raise Failure(Reason.INVALID_SPEC, f"spec.{field}: {problem}")
    for name, problem in _indivisible(spec, layout, shape):

        def works(value: int, name: str = name) -> bool:
            changed = replace(layout, **{name: value})  # type: ignore[arg-type]
            return not any(_indivisible(spec, changed, shape))

        whole = shape.layers if shape and name == "virtual_pipeline" else spec.resources.ranks
        candidates = (number for number in range(1, whole + 1) if whole % number == 0)
        if name in ("expert", "context"):
            advice = _any_of(list(filter(works, candidates)))
        else:
            advice = _nearest(getattr(layout, name), candidates, works)
        advice = advice or "Change resources too."
        raise Failure(Reason.INVALID_SPEC, f"spec.parallelism.{to_camel(name)}: {problem} {advice}")

    if _leaves_ranks_idle(spec, layout):
        batch, groups = spec.training.global_batch_size, spec.resources.ranks // layout.model_ranks
        advice = _nearest(batch, range(max(groups, batch - batch % groups), batch + groups + 1, groups), lambda _: True)
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.training.globalBatchSize: {batch} is not divisible by the data-parallel size, {groups}. {advice}",
        )


def _nearest(value: int, candidates: Iterable[int], works: Callable[[int], bool]) -> str:
    working = [candidate for candidate in candidates if works(candidate)]
    below, above = [number for number in working if number < value], [number for number in working if number > value]
    return _any_of(below[-1:] + above[:1])


def _any_of(values: list[int]) -> str:
    choices = filter(None, [", ".join(map(str, values[:-1])), *map(str, values[-1:])])
    return f"Use {' or '.join(choices)}." if values else ""


def _conflicts(spec: Spec, layout: Layout) -> Iterator[tuple[str, str]]:
    gpu, model = spec.resources.gpu, spec.model
    if layout.engine == "fsdp2" and (names := _megatron_only(spec)):
        yield f"parallelism.{names[0]}", "only the megatron engine has it. Set parallelism.engine, or leave this out."
    if spec.freezes_model and spec.kind.trains and layout.engine == "megatron":
        method = "LoRA" if spec.lora else "prompt learning"
        yield "parallelism.engine", f"{method} runs on the fsdp2 engine only. Use fsdp2."
    if spec.lora and spec.lora.quantize and spec.training.precision == "fp8-mixed":
        yield "lora.quantize", "the weights cannot be both in NF4 and in FP8. Leave training.precision out."
    if spec.prompt_learning and model.add_tokens:
        yield "model.addTokens", "prompt learning leaves the embeddings frozen. Use lora, or leave this out."
    if layout.engine not in spec.kind.engines:
        yield "parallelism.engine", f"task: {spec.task} does not run on {layout.engine}. Use fsdp2."
    if spec.kind.embeds and layout.tensor > 1:
        yield "parallelism.tensor", "an embedding model is sharded, not split. Use 1."
    if spec.freezes_model and layout.tensor > 1:
        yield "parallelism.tensor", "a frozen model is sharded, not split. Use 1."
    if layout.engine == "megatron" and layout.replicate > 1:
        yield "parallelism.replicate", "only the fsdp2 engine has it; megatron always replicates. Leave it out."
    if layout.virtual_pipeline > 1 and layout.pipeline == 1:
        yield "parallelism.virtualPipeline", "it needs a pipeline of 2 or more stages. Set one, or leave this out."
    if layout.sequence and layout.tensor == 1:
        yield "parallelism.sequence", "it needs a tensor size of 2 or more. Set one, or leave this out."
    if layout.context > 1 and spec.training.packing == (layout.engine == "megatron"):
        rows = "whole rows" if layout.engine == "megatron" else "packs"
        yield "training.packing", f"context parallelism on {layout.engine} takes {rows}. Leave packing out."
    for name in _fsdp2_only(spec, layout) if layout.engine == "megatron" else ():
        yield name, "only the fsdp2 engine has this value. Use fsdp2, or leave this out."
    if spec.optimizer.name == "adamw8bit" and layout.tensor > 1:
        yield "parallelism.tensor", "it would cut through the blocks that adamw8bit keeps its moments in. Use 1."
    if spec.optimizer.name == "muon" and spec.prompt_learning:
        yield "optimizer.name", "muon updates the blocks' matrices, which prompt learning leaves frozen. Use adamw."
    if spec.training.precision == "fp8-mixed" and (not gpu or (gpu.type and not CARDS[gpu.type].has_fp8)):
        yield "training.precision", "fp8-mixed needs an Ada, Hopper or Blackwell GPU. Leave precision out."
    if layout.engine == "megatron" and spec.parallelism.keep_gathered is not None:
        yield "parallelism.keepGathered", "only the fsdp2 engine has it; megatron never scatters weights. Leave it out."
    if spec.profiling and not gpu and (spec.profiling.tool == "nsys" or spec.profiling.memory_snapshot):
        yield "profiling", "nsys and memorySnapshot watch a GPU, and this job has none. Use tool: torch alone."
    if model.preset and model.pretrained and not model.source and not PRESETS[model.preset].has_weights:
        yield "model.init", f"{model.preset} has no published weights. Set model.source, or use random."


def _model_conflicts(spec: Spec, layout: Layout, shape: Shape) -> Iterator[tuple[str, str]]:
    kinds = f"{', '.join(SPLITTABLE)} models, and this is {shape.kind}"
    if not shape.architecture.is_splittable and layout.engine == "megatron":
        yield "parallelism.engine", f"megatron trains {kinds}. Use fsdp2."
    if not shape.architecture.is_splittable and layout.tensor > 1:
        yield "parallelism.tensor", f"it splits {kinds}. Use 1."
    if shape.architecture.is_gpt2_style and layout.engine == "fsdp2" and spec.training.precision == "fp8-mixed":
        yield "training.precision", "on fsdp2, fp8-mixed has no form for GPT-2's layers. Use bf16-mixed, or megatron."
    if shape.architecture.is_encoder and not spec.kind.takes_encoders:
        yield "task", f"a {shape.kind} model cannot write text. Use pretrain, classify, reward or embed."
    if shape.architecture.only_classifies and not (spec.kind.pools or spec.is_untold):
        yield "task", f"a {shape.kind} model is not pre-trained here. Use classify, reward or embed."
    if shape.architecture.is_encoder and spec.lora and not (spec.kind.pools or spec.is_untold):
        yield "lora", "it does not adapt an encoder's pre-training. Leave it out."
    if shape.architecture.is_encoder and spec.kind.pools and layout.tensor > 1:
        yield "parallelism.tensor", "an encoder is split only in pre-training. Use 1."
    if shape.architecture.is_encoder and layout.context > 1:
        yield "parallelism.context", "it splits causal models only. Use 1."
    if not shape.packs and layout.context > 1:
        yield "parallelism.context", f"it splits packs, and a {shape.kind} model cannot be packed. Use 1."
    if shape.understood and not shape.experts and layout.expert > 1:
        yield "parallelism.expert", f"a {shape.kind} model has no experts. Use 1."


def _indivisible(spec: Spec, layout: Layout, shape: Shape | None) -> Iterator[tuple[str, str]]:
    if shape:
        if math.gcd(shape.heads, shape.kv_heads, shape.ffn) % layout.tensor:
            sizes = f"{shape.heads} heads, {shape.kv_heads} key-value heads and a feed-forward size of {shape.ffn}"
            yield "tensor", f"{layout.tensor} must divide each of the model's {sizes}."
        elif layout.engine == "megatron" and layout.tensor > 1 and spec.training.precision == "fp8-mixed":
            widths = (shape.ffn, shape.query_width, shape.query_width + 2 * shape.key_width)
            if any(width // layout.tensor % FP8_ALIGNMENT for width in widths):
                yield "tensor", f"{layout.tensor} leaves matrices whose sizes FP8 cannot divide by {FP8_ALIGNMENT}."
        if layout.engine == "fsdp2" and (heads := max(1, shape.heads // layout.tensor)) % layout.context:
            yield "context", f"{layout.context} must divide the {heads} attention heads that the ranks share out."
        if shape.experts % layout.expert:
            yield "expert", f"{layout.expert} must divide the model's {shape.experts} experts."
        if shape.layers % layout.pipeline:
            yield "pipeline", f"the model's {shape.layers} layers are not divisible by {layout.pipeline}."
        elif (per_stage := shape.layers // layout.pipeline) % layout.virtual_pipeline:
            yield "virtual_pipeline", f"a stage's {per_stage} layers are not divisible by {layout.virtual_pipeline}."
    ranks, product = spec.resources.ranks, layout.model_ranks * layout.replicate
    if ranks % product:
        degrees = {name: getattr(layout, name) for name in ("replicate", "context", "pipeline", "tensor")}
        used = {name: degree for name, degree in degrees.items() if degree > 1}
        factors = " x ".join(f"{name} {degree}" for name, degree in used.items())
        yield next(iter(used)), f"the job's {ranks} ranks are not divisible by {factors}."
    elif (shards := ranks // layout.replicate) % layout.expert:
        yield "expert", f"{layout.expert} must divide the {shards} ranks that hold a copy of the model."
