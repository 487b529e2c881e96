"""The inputs and settings that tell one run from another."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from trainmaster.api.adapters import Lora
from trainmaster.api.base import Json
from trainmaster.api.identity import run_settings
from trainmaster.api.reasons import Failure
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.adapters.lora.inheritance import check_base, inherit
from trainmaster_trainer.functions.source import FunctionSource
from trainmaster_trainer.models.description import ModelDescription, describe_model, with_image_processor, with_pooling
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.pooling import Pooling
from trainmaster_trainer.models.reference import describe_reference
from trainmaster_trainer.objectives.balancing import with_balancing
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.storage.digests import Digests, SampledDigests
from trainmaster_trainer.storage.markers import FORMAT_VERSION
from trainmaster_trainer.storage.paths import StoragePath


@contextlib.contextmanager
def _named_as(adapter: ModelFiles | None) -> Iterator[None]:
    """An adapter's checks speak of lora.from."""
    try:
        yield
    except Failure as failure:
        raise Failure(
            failure.reason, failure.message.replace("spec.lora.from", adapter.field if adapter else "spec.lora")
        ) from failure


@dataclass(frozen=True)
class Identity:
    model: ModelFiles | None
    tokenizer: ModelFiles | None
    inputs: list[Input]
    pins: dict[str, str]  # hub branch -> the commit that it had when the run began
    contents: dict[str, str]
    earlier_prompts: StoragePath | None
    reference: ModelFiles | None  # a teacher, or a stated reference
    chat_template: str | None  # if the spec gives its location
    earlier_adapter: ModelFiles | None
    functions: list[FunctionSource]  # that give rewards
    digests: Digests
    is_earlier_run: bool  # an earlier release began it, so it keeps the defaults of that
    scorers: list[FunctionSource]
    reference_adapter: ModelFiles | None
    pooling: Pooling | None  # the source's, for an embedding model

    @property
    def whole_digests(self) -> dict[str, str]:
        return {location: entry["digest"] for location, entry in self.digests.found.items()}

    def check_adapters_base(self, spec: Spec) -> None:
        def check(adapter: ModelFiles, base: ModelFiles) -> None:
            sampled = SampledDigests(self.digests.found)
            check_base(adapter, base, lambda began: base.identity(sampled if began < FORMAT_VERSION else self.digests))

        if self.model and self.earlier_adapter and spec.lora and not spec.lora.allow_other_base:
            check(self.earlier_adapter, self.model)
        if self.reference and self.reference_adapter:
            with _named_as(self.reference_adapter):
                check(self.reference_adapter, self.reference)

    def fetch(self) -> None:
        """Called on one rank of each node, so that the others find the files there."""
        for files in filter(None, (self.model, self.tokenizer, self.reference)):
            files.fetch_description()
        for files in filter(None, (self.earlier_adapter, self.reference_adapter)):
            if (files.fetch_description() / "adapter_config.json").exists():
                files.fetch_weights("adapter_model.safetensors")

    def with_weights(self, spec: Spec) -> list[ModelFiles]:
        return [files for files in (self.reference, self.model if spec.model.pretrained else None) if files]

    def describe(self, spec: Spec) -> ModelDescription:
        folder = self.model.fetch_description() if self.model else None
        model = describe_model(spec, folder, self.tokenizer, self.chat_template)
        if self.is_earlier_run:
            return model
        model = with_pooling(spec, with_image_processor(spec, model), self.pooling)
        if self.earlier_adapter:
            model = inherit(model, self.earlier_adapter, has_stated_template=bool(spec.data.chat_template))
        return with_balancing(spec, model)

    def adapter(self, spec: Spec, model: ModelDescription) -> Adapter | None:
        return adapter_for(spec, model, self.model, self.earlier_prompts, self.earlier_adapter)

    def adapter_of_reference(self, spec: Spec, reference: ModelDescription) -> Adapter | None:
        """An adapter that is scored against its own base meets that as it did in training, quantized or not."""
        is_own_base = not spec.kind.trains and self.reference and self.reference.location == spec.model.source
        quantize = spec.lora.quantize if spec.lora and is_own_base else None
        if not (self.reference_adapter or quantize):
            return None
        own = spec.model_copy(update={"lora": Lora(quantize=quantize)})
        with _named_as(self.reference_adapter):
            return adapter_for(own, reference, self.reference, None, self.reference_adapter)

    def describe_reference(self, spec: Spec, model: ModelDescription) -> ModelDescription | None:
        return describe_reference(spec, model, self.reference) if self.reference else None

    def tokenizing_settings(self, spec: Spec, model: ModelDescription) -> object:
        """Besides a source's own settings and contents, all that decides how its rows become tokens."""
        return [
            spec.scored_task,
            self.contents,
            spec.model.config,
            model.sequence_length if spec.kind.reads_documents else model.length_limit,
            spec.data.chat_template,
            spec.data.overlong or ("truncate" if self.is_earlier_run else None),  # the default then, for every task
            spec.data.format_options,
            spec.data.special_tokens,
            *(
                [spec.grpo and spec.grpo.reward_names, spec.evaluation.generate and spec.evaluation.generate.metrics]
                if spec.scored_task == "grpo"
                else ()
            ),
            *filter(None, [spec.model.image_processor, spec.data.fetch_image_urls]),
            *(spec.model.add_tokens or ()),
            *(spec.data.labels or ()),
            *filter(None, [spec.data.problem_type, spec.reads_ratings]),
            *(task.to_json() for task in (spec.prompt_learning.tasks if spec.prompt_learning else ())),
        ]

    def fingerprint(self, spec: Spec, engine: str, sequence_length: int) -> Json:
        """What decides each step's examples and the shape of the state. Keys are what OutputConflict shows."""
        entries = run_settings(spec) | self.contents
        entries |= {"parallelism.engine": engine, "training.sequenceLength": sequence_length}
        for item in self.inputs:
            entries |= {f"the content of {name}": digest for name, digest in item.contents.items()}
        return entries
