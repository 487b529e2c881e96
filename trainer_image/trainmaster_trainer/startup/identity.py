"""Finds a job's inputs, and sums up what makes this run the run that it is."""

import hashlib
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.identity import run_settings
from trainmaster.api.spec import Spec
from trainmaster.planning.presets import PRESETS, model_location
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.adapters.prompts import table
from trainmaster_trainer.data.sources import TokenSource
from trainmaster_trainer.models.chat_template import read_chat_template
from trainmaster_trainer.models.description import ModelDescription, describe_model
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.second import describe_second
from trainmaster_trainer.startup.inputs import Input, find_inputs
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath


@dataclass(frozen=True)
class Identity:
    model: ModelFiles | None
    tokenizer: ModelFiles | None
    inputs: list[Input]
    pins: dict[str, str]  # hub branch -> the commit that it had when the run began
    contents: dict[str, str]
    earlier_prompts: StoragePath | None
    second: ModelFiles | None  # a teacher, or a stated reference
    chat_template: str | None  # if the spec gives its location
    earlier_adapter: ModelFiles | None

    def fetch(self) -> None:
        """Called on one rank of each node, so that the others find the files there."""
        for files in filter(None, (self.model, self.tokenizer, self.second)):
            files.fetch_description()
        if self.earlier_adapter and (self.earlier_adapter.fetch_description() / "adapter_config.json").exists():
            self.earlier_adapter.fetch_weights("adapter_model.safetensors")

    def with_weights(self, spec: Spec) -> list[ModelFiles]:
        return [files for files in (self.second, self.model if spec.model.pretrained else None) if files]

    def describe(self, spec: Spec) -> ModelDescription:
        folder = self.model.fetch_description() if self.model else None
        return describe_model(spec, folder, self.tokenizer, self.chat_template)

    def adapter(self, spec: Spec, model: ModelDescription) -> Adapter | None:
        return adapter_for(spec, model, self.model, self.earlier_prompts, self.earlier_adapter)

    def describe_second(self, spec: Spec, model: ModelDescription) -> ModelDescription | None:
        return describe_second(spec, model, self.second) if self.second else None

    def recipe(self, spec: Spec, model: ModelDescription) -> object:
        """Besides a source's own settings and contents, all that decides how its rows become tokens."""
        return [
            spec.task,
            self.contents,
            spec.model.config,
            model.sequence_length,
            spec.data.chat_template,
            spec.data.overlong,
            spec.data.format_options,
            spec.data.special_tokens,
            *(spec.model.add_tokens or ()),
            *(task.to_json() for task in (spec.prompt_learning.tasks if spec.prompt_learning else ())),
        ]

    def fingerprint(self, spec: Spec, engine: str, sequence_length: int) -> Json:
        """What decides each step's examples and the shape of the state. Keys are what OutputConflict shows."""
        entries = run_settings(spec) | self.contents
        entries |= {"parallelism.engine": engine, "training.sequenceLength": sequence_length}
        for item in self.inputs:
            entries |= {f"the content of {name}": digest for name, digest in item.contents.items()}
        return entries


def _pinned(
    field: str, location: str, revision: str | None, volumes: dict[str, str], pins: dict[str, str]
) -> ModelFiles:
    """A branch that has moved since the run began is still read at its commit of then."""
    pin = f"model {location}@{revision or 'main'}"
    files = ModelFiles(f"spec.{field}", location, volumes, pins.get(pin, revision)).pinned()
    if files.revision:
        pins[pin] = files.revision
    return files


def find_model(spec: Spec, volumes: dict[str, str], pins: dict[str, str]) -> ModelFiles | None:
    location = model_location(spec.model)
    return _pinned("model.source", location, spec.model.revision, volumes, pins) if location else None


def find_identity(spec: Spec, volumes: dict[str, str], earlier_pins: dict[str, str]) -> Identity:
    pins, preset = dict(earlier_pins), spec.model.preset
    inputs = find_inputs(spec, volumes, pins)
    model = tokenizer = find_model(spec, volumes, pins)
    contents = {"model.source": model.identity()} if model else {"model.preset": str(preset)}
    needs_tokenizer = any(not isinstance(item.source, TokenSource) or str(preset).startswith("bert") for item in inputs)
    default = PRESETS[preset].tokenizer if preset and not model and needs_tokenizer else None
    if location := spec.model.tokenizer or default:
        tokenizer = _pinned("model.tokenizer", location, None, volumes, pins)
        contents["model.tokenizer"] = tokenizer.identity()
    earlier = None
    if spec.prompt_learning and spec.prompt_learning.restore_from:
        earlier = locate(spec.prompt_learning.restore_from, volumes)
        earlier = earlier / "model" if (earlier / "model" / table.INDEX).exists() else earlier
        table.PromptTable.read(earlier)
        contents["promptLearning.restoreFrom"] = "".join((earlier / name).digest() for name in table.FILES)
    second = None
    if spec.second_model:
        field, stated = spec.second_model
        second = _pinned(field, stated.source, stated.revision, volumes, pins)
        contents[field] = second.identity()
    template = None
    if location := spec.data.template_location:
        template = read_chat_template(_pinned("data.chatTemplate", location, None, volumes, pins))
        contents["the content of data.chatTemplate"] = hashlib.sha256(template.encode()).hexdigest()[:16]
    adapter = _pinned("lora.from", spec.lora.start, None, volumes, pins) if spec.lora and spec.lora.start else None
    if adapter:
        contents["lora.from"] = adapter.identity()
    return Identity(model, tokenizer, inputs, pins, contents, earlier, second, template, adapter)
