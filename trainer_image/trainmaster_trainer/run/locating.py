"""Finds a job's models and data, and pins each to what it holds now."""

import hashlib

from trainmaster.api.spec import Spec
from trainmaster.planning.presets import PRESETS, model_location
from trainmaster_trainer.adapters.prompts import table
from trainmaster_trainer.data.sources import TokenSource
from trainmaster_trainer.functions.source import FunctionSource
from trainmaster_trainer.models.chat_template import read_chat_template
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.pooling import Pooling
from trainmaster_trainer.run.identity import Identity
from trainmaster_trainer.run.inputs import find_inputs, with_images
from trainmaster_trainer.storage.digests import Digests
from trainmaster_trainer.storage.locations import locate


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


def _has_vision_tower(model: ModelFiles) -> bool:
    """A config that is missing or broken is named when it is loaded."""
    config = model.fetch_description() / "config.json"
    return config.exists() and b'"vision_config"' in config.read_bytes()


def find_identity(
    spec: Spec, volumes: dict[str, str], earlier_pins: dict[str, str], digests: Digests, is_earlier_run: bool = False
) -> Identity:
    pins, preset = dict(earlier_pins), spec.model.preset
    inputs = find_inputs(spec, volumes, pins, digests, is_earlier_run)
    model = tokenizer = find_model(spec, volumes, pins)
    if model and spec.kind.takes_images and not is_earlier_run and _has_vision_tower(model):
        inputs = [with_images(item, digests) for item in inputs]
    contents = {"model.source": model.identity(digests)} if model else {"model.preset": str(preset)}
    needs_tokenizer = any(not isinstance(item.source, TokenSource) or str(preset).startswith("bert") for item in inputs)
    default = PRESETS[preset].tokenizer if preset and not model and needs_tokenizer else None
    if location := spec.model.tokenizer or default:
        tokenizer = _pinned("model.tokenizer", location, None, volumes, pins)
        contents["model.tokenizer"] = tokenizer.identity(digests)
    earlier = None
    if spec.prompt_learning and spec.prompt_learning.restore_from:
        earlier = locate(spec.prompt_learning.restore_from, volumes)
        earlier = earlier / "model" if (earlier / "model" / table.INDEX).exists() else earlier
        table.PromptTable.read(earlier)
        contents["promptLearning.restoreFrom"] = "".join(digests.of([earlier / name for name in table.FILES]))
    reference = reference_adapter = None
    if spec.reference_model:
        field, stated = spec.reference_model
        reference = _pinned(field, stated.source, stated.revision, volumes, pins)
        contents[field] = reference.identity(digests)
        if stated.adapter:
            reference_adapter = _pinned(f"{field}.adapter", stated.adapter, None, volumes, pins)
            contents[f"{field}.adapter"] = reference_adapter.identity(digests)
    template = None
    if location := spec.data.template_location:
        template = read_chat_template(_pinned("data.chatTemplate", location, None, volumes, pins))
        contents["the content of data.chatTemplate"] = hashlib.sha256(template.encode()).hexdigest()[:16]
    adapter = _pinned("lora.from", spec.lora.start, None, volumes, pins) if spec.lora and spec.lora.start else None
    if adapter:
        contents["lora.from"] = adapter.identity(digests)
    # An adapter was trained with its own.
    sources = filter(None, (adapter, model) if spec.kind.embeds else ())
    if pooling := next(filter(None, map(Pooling.read, sources)), None):
        contents["the model's pooling"] = (
            f"{'+'.join(pooling.modes)}{'' if pooling.includes_prompt else ', without the prompt'}"
        )
    functions = [FunctionSource.find(field, location, volumes) for field, location in spec.reward_functions.items()]
    contents |= {f"the source of {each.field.removeprefix('spec.')}": each.digest for each in functions}
    return Identity(
        model,
        tokenizer,
        inputs,
        pins,
        contents,
        earlier,
        reference,
        template,
        adapter,
        functions,
        digests,
        is_earlier_run,
        [FunctionSource.find(field, location, volumes) for field, location in spec.scoring_functions.items()],
        reference_adapter,
        pooling,
    )
