"""README.md of a model or an adapter. It holds no row, and no text of the spec's that could be one."""

import json
import re
import shlex

from trainmaster.api.base import Json
from trainmaster.api.locations import Location
from trainmaster.planning.presets import PRESETS
from trainmaster.planning.rollouts import VLLM_RANKS
from trainmaster_trainer.data.formats import Style, prompt_of
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.output.pages.facts import RunFacts
from trainmaster_trainer.output.pages.rendering import render

_SHOWN = re.compile(
    r"task|(lora|preference|distillation|grpo|optimizer)(\.|$)|training\.(globalBatchSize|seed)|model\.config\."
)
_BLANKS = Row({name: name.upper() for name in ("context", "question", "instruction", "prompt")}, "", Columns({}))
_FRAMES = {
    each: prompt_of(_BLANKS, each, Style(reads_extras=False)) for each in ("squad", "alpaca", "prompt-completion")
}


def _on_hub(location: str | None) -> str | None:
    return parsed.root if (parsed := Location.parse(location or "")).scheme == "hf" else None


def _vllm_command(config: Json, base: str, commit: str | None, name: str) -> str | None:
    """For the adapter with this config, if it holds nothing but the adapters of linear layers."""
    needed = max([config.get("r", 0), *(config.get("rank_pattern") or {}).values()])
    rank = next((each for each in VLLM_RANKS if each >= needed), None)
    is_more = config.get("modules_to_save") or config.get("target_parameters") or config.get("use_dora")
    if not rank or config.get("task_type") != "CAUSAL_LM" or is_more:
        return None
    lines = (
        ["vllm", "serve", base, *(["--revision", commit] if commit else [])],
        ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={name}"],
        # vLLM would take both from the base, and so lose the chat template and the stop tokens that were taught.
        ["--tokenizer", name, "--generation-config", name],
    )
    return " \\\n  ".join(map(shlex.join, lines))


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
    adapter = (run.root / folder / "adapter_config.json").read_json()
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
        prompts=[_FRAMES[each] for each in run.record.get("formats", ()) if each in _FRAMES and not labels],
        auto_class=auto_class,
        labels=labels,
        task=spec["task"],
        is_plain_reward=spec["task"] == "reward" and "prompt-completion" in run.record.get("formats", ()),
        has_images=bool(run.record.get("plan", {}).get("images")),
        name=json.dumps(name),
        serving=adapter and base and _vllm_command(adapter, _on_hub(base) or base, commit, "path/to/this/folder"),
        base_arguments=json.dumps(_on_hub(base) or base) + (f', revision="{commit}"' if commit else ""),
    )
