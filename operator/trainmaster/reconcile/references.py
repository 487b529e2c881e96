"""Puts what other jobs have left in the place of `job://NAME`."""

import copy
from collections.abc import Iterator, Mapping

from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.job import TrainingJob
from trainmaster.api.locations import Location
from trainmaster.api.manifest import validate_job
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.scoring import take_over_scoring
from trainmaster.api.spec import Spec
from trainmaster.api.status import Source, Status
from trainmaster.api.trials import trials_of
from trainmaster.reconcile.access import access_of, take_over_access

_WITHOUT_TEXT = {"classify": "a classifier", "reward": "a reward model", "embed": "an embedding model"}
_PASSED_ON = ("task", "model", "lora", "preference", "distillation", "grpo", "training", "evaluation")


def _places(stated: Json) -> Iterator[tuple[str, Json, str]]:
    """Each field that may name a job: its path, its section and its key. A model comes before its adapter."""
    yield "model.source", stated["model"], "source"
    yield "lora.from", stated.get("lora") or {}, "from"
    yield "promptLearning.restoreFrom", stated.get("promptLearning") or {}, "restoreFrom"
    others = {
        "distillation.teacher": (stated.get("distillation") or {}).get("teacher"),
        "preference.reference": (stated.get("preference") or {}).get("reference"),
    }
    for number, reward in enumerate((stated.get("grpo") or {}).get("rewards", ())):
        others[f"grpo.rewards[{number}].model"] = reward.get("model")
    for path, section in others.items():
        yield from ((f"{path}.{key}", section or {}, key) for key in ("source", "adapter"))


def _job_in(location: object) -> str | None:
    return parsed.root if (parsed := Location.parse(str(location))).scheme == "job" else None


def named_jobs(stated: Json) -> dict[str, str]:
    """By the paths of the fields that name them."""
    return {path: name for path, section, key in _places(stated) if (name := _job_in(section.get(key)))}


def result_of(name: str, spec: Spec, status: Status | None = None) -> Source:
    """What a job has left, or without its status, will leave. `spec` names no job itself."""
    status, best = status or Status(), status and status.sweep and status.sweep.best
    own = trials[min(best or 0, len(trials) - 1)].spec if (trials := trials_of(spec)) else spec
    stated, root = own.stated(), spec.output.location.rstrip("/")
    passed_on = {key: stated[key] for key in _PASSED_ON if key in stated} | access_of(spec)
    passed_on["data"] = {key: value for key, value in stated["data"].items() if key not in ("train", "chatTemplate")}
    if status.commits and status.commits.base and (own.model.source or "").startswith("hf://"):
        passed_on["model"]["revision"] = status.commits.base
    commits = status.pinned_commits
    if not own.kind.trains:  # it hands on what it has scored
        adapter = own.lora.start if own.lora else None
        model = None if adapter else own.model.source
    else:
        model = f"{root}/model" if own.writes_whole_model or own.prompt_learning else None
        adapter = f"{root}/adapter" if own.lora else None
        digests = (status.commits.model, status.commits.adapter) if status.commits else (None, None)
        commits |= {
            folder: digest for folder, digest in zip((model, adapter), digests, strict=True) if folder and digest
        }
    return Source(job=name, model=model, adapter=adapter, commits=commits, spec=passed_on)


def _refusal(path: str, source: Source, problem: str) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"spec.{path}: job {source.job} {problem}")


def _put_model(stated: Json, source: Source, is_expected: bool) -> None:
    base, lora = copy.deepcopy(source.spec["model"]), stated.get("lora")
    start = (lora or {}).get("from")
    goes_on = not source.model or (source.adapter and _job_in(start) == source.job)
    if goes_on and (lora is None and stated.get("task") != "evaluate"):
        advice = "Set lora: {} here to train that further, or lora.merge: true there to get a whole model."
        raise _refusal("model.source", source, f"leaves an adapter. {advice}")
    if goes_on and start and _job_in(start) != source.job:
        raise _refusal("model.source", source, "leaves an adapter, and lora.from names another. Set lora.merge there.")
    if goes_on:
        stated["lora"] = (lora or {}) | {"from": f"job://{source.job}"}
    elif is_expected:  # it will have the shape of what it is trained from
        base.pop("addTokens", None)
    elif source.spec.get("task") != "evaluate":
        base = {"source": source.model}
    own = {key: value for key, value in stated["model"].items() if key != "source"}
    stated["model"] = base | own | {"config": base.get("config", {}) | own.get("config", {})}


def _put_adapter(stated: Json, source: Source) -> None:
    stated["lora"]["from"] = source.adapter
    if quantize := source.spec["lora"].get("quantize"):  # the adapter has learned to make up for its rounding
        stated["lora"].setdefault("quantize", quantize)


def _put_other_model(path: str, section: Json, source: Source, is_expected: bool) -> None:
    base = source.spec["model"]
    if source.model:
        section["source"] = (is_expected and base.get("source")) or source.model
    elif section.get("adapter") or base.keys() & {"addTokens", "config", "tokenizer"} or not base.get("source"):
        raise _refusal(path, source, "leaves an adapter that cannot be used here. Set lora.merge: true there.")
    else:
        section |= {key: base[key] for key in ("source", "revision") if key in base} | {"adapter": source.adapter}


def _check_kind(path: str, stated: Json, source: Source) -> None:
    task, wants_prompts = source.spec.get("task", "sft"), path == "promptLearning.restoreFrom"
    if (task == "prompt-learning") != wants_prompts:
        raise _refusal(path, source, "learns no prompts." if wants_prompts else "learns prompts, and leaves no model.")
    if path.endswith((".from", ".adapter")) and not source.adapter:
        raise _refusal(path, source, "leaves no adapter. Name it as the model instead.")
    wants_text = not path.startswith("grpo.") and stated.get("task") not in (*_WITHOUT_TEXT, "evaluate")
    if task in _WITHOUT_TEXT and wants_text:
        raise _refusal(path, source, f"leaves {_WITHOUT_TEXT[task]}, which writes no text. Name another.")


def with_results(job: TrainingJob, sources: Mapping[str, Source], is_expected: bool = False) -> TrainingJob:
    """Raises a Failure. `is_expected`: to check it early, by the models that its sources start from."""
    stated = job.spec.stated()
    if not (names := named_jobs(stated)):
        return job
    if name := names.get("model.source"):
        _check_kind("model.source", stated, sources[name])
        _put_model(stated, sources[name], is_expected)
    for path, section, key in _places(stated):
        if not (name := _job_in(section.get(key))):
            continue
        _check_kind(path, stated, source := sources[name])
        if path == "lora.from":
            _put_adapter(stated, source)
        elif key == "source":
            _put_other_model(path, section, source, is_expected)
        else:
            section[key] = source.adapter if key == "adapter" else source.model
    if job.spec.task == "evaluate" and (name := names.get("lora.from") or names.get("model.source")):
        take_over_scoring(stated, copy.deepcopy(sources[name].spec))
    try:
        inputs = set(validate_job(job.stated() | {"spec": stated}).spec.inputs()) - set(job.spec.inputs())
        for name in dict.fromkeys(names.values()):
            take_over_access(stated, sources[name].spec, inputs)
        return validate_job(job.stated() | {"spec": stated})
    except InvalidManifest as problems:
        raise Failure(
            Reason.INVALID_SPEC, f"With what job://{next(iter(names.values()))} leaves: {problems}"
        ) from problems
