"""README.md of a model or an adapter. It holds no row, and no text of the spec's that could be one."""

import json
import re

from trainmaster.api.locations import Location
from trainmaster.planning.presets import PRESETS
from trainmaster_trainer.output.pages.facts import RunFacts
from trainmaster_trainer.output.pages.rendering import render

_SHOWN = re.compile(
    r"task|(lora|preference|distillation|optimizer)(\.|$)|training\.(globalBatchSize|seed)|model\.config\."
)


def _on_hub(location: str | None) -> str | None:
    return parsed.root if (parsed := Location.parse(location or "")).scheme == "hf" else None


def model_card(run: RunFacts, folder: str, auto_class: str, name: str, labels: int) -> str:
    """`name`: what `from_pretrained` is to be given."""
    spec, pins = run.record["spec"], run.record.get("pins", {})
    model, sources = spec["model"], spec["data"].get("train", [])
    is_pretrained = run.record["fingerprint"]["model.init"] == "pretrained"
    base = (model.get("source") or PRESETS[model["preset"]].tokenizer) if is_pretrained else None
    commit = pins.get(f"model {base}@{model.get('revision', 'main')}")
    header = {
        "library_name": "peft" if folder == "adapter" else "transformers",
        "base_model": _on_hub(base),
        "datasets": [found for each in sources if (found := _on_hub(each["source"]))],
        "tags": ["trainmaster", spec["task"]],
    }
    return render(
        "card.md",
        header={key: json.dumps(value) for key, value in header.items() if value},
        run=run,
        is_adapter=folder == "adapter",
        has_prompts=folder == "model" and "promptLearning" in spec,
        adds_tokens="addTokens" in model,
        base=base,
        commit=commit,
        sources=[each["source"] for each in sources],
        settings={key: value for key, value in run.settings.items() if _SHOWN.match(key)},
        auto_class=auto_class,
        labels=labels,
        name=json.dumps(name),
        base_arguments=json.dumps(_on_hub(base) or base) + (f', revision="{commit}"' if commit else ""),
    )
