"""Fields that are accepted, and that the rest of the spec leaves without effect."""

from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from trainmaster.api.base import Section
from trainmaster.api.spec import Spec
from trainmaster.api.units import seconds

_OF_TABLES = ("delimiter", "header", "quotes")
_NOT_TABLES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".txt", ".md")


def ineffective_fields(spec: Spec) -> list[str]:
    found = (*_of_scoring(spec), *_of_data(spec), *_of_the_recipe(spec), *_of_pods(spec))
    return [f"spec.{field} has no effect: {why}." for field, why in found][:4]


def _changed(section: Section, *names: str) -> list[str]:
    """Those that differ from their defaults."""
    return [to_camel(name) for name in names if getattr(section, name) != type(section).model_fields[name].default]


def _of_scoring(spec: Spec) -> Iterator[tuple[str, str]]:
    if spec.kind.trains:
        return
    of_training = {
        "training": ("max_steps", "epochs", "loss_scale", "activation_checkpointing"),
        "evaluation": ("every_steps", "early_stopping"),
        "output": ("export",),
    }
    fields = [f"{part}.{name}" for part, names in of_training.items() for name in _changed(getattr(spec, part), *names)]
    fields += [part for part in ("optimizer", "checkpoints", "profiling") if part in spec.model_fields_set]
    yield from ((field, "task: evaluate trains nothing") for field in fields)


def _of_data(spec: Spec) -> Iterator[tuple[str, str]]:
    data = spec.data
    if spec.kind.reads_documents:
        for name in _changed(data, "overlong"):
            yield f"data.{name}", "pre-training cuts documents into sequences, and loses nothing"
    for name in _changed(data, "format") if data.mock else ():
        yield f"data.{name}", "mock data has no rows"
    if not spec.kind.has_row_formats and any(
        each.format for each in (data, *(data.train or ()), *(data.validation or ()))
    ):
        yield "data.format", f"task: {spec.task} tells the layout of its rows from their columns"
    reads_plain_texts = spec.kind.has_classes or spec.kind.embeds
    if reads_plain_texts or spec.kind.reads_documents or spec.prompt_learning:
        # A template that is given to a language model is at least exported with it.
        for name in _changed(data, "format_options", "special_tokens", *(["chat_template"] * reads_plain_texts)):
            yield f"data.{name}", f"task: {spec.task} reads no chats"
    for name in () if spec.kind.has_classes or spec.is_untold else _changed(data, "labels", "problem_type"):
        yield f"data.{name}", f"task: {spec.task} has no classes"
    if data.labels and data.problem_type == "regression":
        yield "data.labels", "a regression has no classes"
    if data.train and len(data.train) == 1 and data.train[0].weight:
        yield "data.train[0].weight", "there is only one source"
    for role, sources in (("train", data.train), ("validation", data.validation)):
        for number, entry in enumerate(sources or ()):
            field, ending = f"data.{role}[{number}]", f".{entry.file_type}" if entry.file_type else entry.source.lower()
            if (entry.format or data.format) == "tokens":
                for name in _changed(entry, "columns", "ignore_columns", "file_type", "encoding", *_OF_TABLES):
                    yield f"{field}.{name}", "token files hold no rows"
            elif (names := _changed(entry, *_OF_TABLES)) and ending.endswith((*_NOT_TABLES, ".text")):
                yield f"{field}.{names[0]}", "the file is no CSV or TSV"
            elif entry.encoding and ending.endswith((".parquet", ".arrow")):
                yield f"{field}.encoding", "Parquet and Arrow are always UTF-8"


def _of_the_recipe(spec: Spec) -> Iterator[tuple[str, str]]:
    data, optimizer, steps = spec.data, spec.optimizer, spec.training.max_steps
    if optimizer.offload and not spec.resources.gpu:
        yield "optimizer.offload", "without a GPU, the state is in host memory anyway"
    if optimizer.schedule == "constant":
        # The warm-up is a share of decaySteps, unless it is given in steps.
        names = ("min_learning_rate", *(["decay_steps"] if optimizer.warmup_steps is not None else []))
        for name in _changed(optimizer, *names):
            yield f"optimizer.{name}", "a constant schedule does not decay"
    if spec.evaluation.max_examples and not (data.validation or data.validation_fraction or data.test_fraction):
        yield "evaluation.maxExamples", "nothing is held out. Set data.validation or data.validationFraction"
    if spec.evaluation.generate and not spec.kind.has_answers:
        yield "evaluation.generate", f"task: {spec.task} is scored by its validation metrics alone"
    if spec.output.visibility == "public" and not spec.output.publish:
        yield "output.visibility", "output.publish is not set"
    if not spec.checkpoints.enabled:
        for name in _changed(spec.checkpoints, "every_steps", "interval", "background", "keep_last", "keep_best"):
            yield f"checkpoints.{name}", "checkpoints.enabled is false"
    if preference := spec.preference:
        if preference.reference and not preference.uses_reference:
            yield "preference.reference", f"{preference.loss} has no reference model"
        if preference.margin is not None and preference.loss == "ipo":
            yield "preference.margin", "ipo's margin follows from beta"
        if preference.margin is not None and preference.loss == "kto":
            yield "preference.margin", "kto has no pairs"
        for name in _changed(preference, "desirable_weight", "undesirable_weight") if preference.loss != "kto" else ():
            yield f"preference.{name}", "only kto weighs good answers against bad ones"
    if spec.grpo and not spec.grpo.uses_vllm:
        for name in _changed(spec.grpo.rollouts, "gpus", "max_lag", "image"):
            yield f"grpo.rollouts.{name}", "the built-in sampler uses the training weights. Set engine: vllm"
        for name in _changed(spec.grpo, "clip"):
            yield f"grpo.{name}", "answers from the present weights all have an importance ratio of 1"
    if spec.lora and spec.lora.dropout and not spec.kind.has_dropout:
        yield "lora.dropout", f"task: {spec.task} trains without dropout"
    if spec.lora and spec.lora.allow_other_base and not spec.lora.start:
        yield "lora.allowOtherBase", "lora.from is not set"
    if spec.profiling and steps and spec.profiling.start_step > steps:
        yield "profiling", f"it starts at step {spec.profiling.start_step}, and the run ends at step {steps}"


def _of_pods(spec: Spec) -> Iterator[tuple[str, str]]:
    pod, resources = spec.pod_template.spec, spec.resources
    if (resources.min_nodes or resources.nodes) < resources.nodes and not seconds(
        spec.run_policy.partial_start_timeout
    ):
        yield "resources.minNodes", "outside a queue a job shrinks after runPolicy.partialStartTimeout, which is off"
    if pod.get("restartPolicy", "Never") != "Never":
        yield "podTemplate.spec.restartPolicy", "retries follow runPolicy.backoffLimit"
    if "terminationGracePeriodSeconds" in pod:
        yield "podTemplate.spec.terminationGracePeriodSeconds", "set runPolicy.gracePeriod instead"
