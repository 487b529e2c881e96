"""What `task: evaluate` takes over from the job that trained its model."""

from trainmaster.api.base import Json
from trainmaster.api.fields import set_field

# On that job's own validation rows, these make the scores come out as its own.
_ON_ITS_ROWS = {
    "training": ("sequenceLength", "precision", "seed"),
    "data": ("format", "formatOptions", "specialTokens", "overlong", "labels", "problemType"),
    "evaluation": ("maxExamples", "generate"),
}


def _rows(spec: Json) -> list[tuple[str, str | None]]:
    return [(entry["source"], entry.get("split")) for entry in spec.get("data", {}).get("validation") or ()]


def _starting_model(trained: Json) -> Json | None:
    model, start = trained.get("model", {}), trained.get("lora", {}).get("from")
    found = {"source": model.get("source"), "revision": model.get("revision"), "adapter": start}
    return {key: value for key, value in found.items() if value} if found["source"] else None


def take_over_scoring(stated: Json, trained: Json) -> None:
    """Fills in what the first spec leaves out. Both are as a manifest has them."""
    task, told = trained.get("task", "sft"), stated.get("evaluation", {}).get("task")
    if stated.get("lora", {}).get("from") and (quantize := trained.get("lora", {}).get("quantize")):
        stated["lora"].setdefault("quantize", quantize)
    if task == "evaluate":
        return
    if task == "preference" and told in (None, task) and not stated.keys() & {"preference", "distillation", "grpo"}:
        reference = _starting_model(trained)
        stated["preference"] = ({"reference": reference} if reference else {}) | trained.get("preference", {})
    if _rows(stated) != _rows(trained) or told not in (None, task) or task == "prompt-learning":
        return
    set_field(stated, "evaluation.task", task)
    for section, keys in _ON_ITS_ROWS.items():
        for key in (key for key in keys if key in trained.get(section, {})):
            stated.setdefault(section, {}).setdefault(key, trained[section][key])
    if task == "embed" and (size := trained.get("training", {}).get("globalBatchSize")):  # the loss's negatives
        stated.setdefault("training", {}).setdefault("globalBatchSize", size)
    for section in trained.keys() & {"distillation", "grpo"}:
        stated.setdefault(section, {key: value for key, value in trained[section].items() if key != "rollouts"})
