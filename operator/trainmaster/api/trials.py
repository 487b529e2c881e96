"""The trials of a sweep, each an ordinary spec."""

import copy
import itertools
import json
import math
import re
from dataclasses import dataclass

from pydantic import ValidationError

from trainmaster.api.base import Json, describe_errors
from trainmaster.api.fields import keys_of, set_field
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.api.sweep import MAX_TRIALS

_SWEPT = re.compile(
    r"(optimizer|training|lora|preference|distillation|grpo|promptLearning|model\.config)(\..*)?"
    r"|data\.train\.\d+\.weight"
)


@dataclass(frozen=True)
class Trial:
    number: int
    settings: Json
    spec: Spec

    def __str__(self) -> str:
        return f"trial {self.number} ({describe_settings(self.settings)})"

    def blamed(self, failure: Failure) -> Failure:
        return Failure(failure.reason, f"spec.sweep, {self}: {failure.message}", failure.signature)


def describe_settings(settings: Json) -> str:
    return ", ".join(f"{path[:100]}: {json.dumps(value)[:60]}" for path, value in settings.items())[:400]


def _invalid(problem: str) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"spec.sweep.parameters: {problem}")


def _with_settings(spec: Spec, settings: Json, location: str) -> Spec:
    """Only the winner is judged and published, by the sweep."""
    stated = spec.stated()
    del stated["sweep"]
    stated["output"] = {"location": location} | {
        key: value for key, value in stated["output"].items() if key == "export"
    }
    (stated.get("evaluation") or {}).pop("require", None)
    try:
        for path, value in settings.items():
            set_field(stated, path, copy.deepcopy(value))
        return Spec.model_validate(stated, by_alias=True, by_name=False)
    except LookupError as error:
        raise _invalid(f"{describe_settings(settings)}: {str(error)[:300]}.") from error
    except ValidationError as error:
        problems = "; ".join(describe_errors(error, model=Spec)[:3])
        raise _invalid(f"with {describe_settings(settings)}, {problems}") from error


def _check_paths(spec: Spec, parameters: dict[str, list]) -> None:
    if (count := math.prod(map(len, parameters.values()))) > MAX_TRIALS:
        raise _invalid(f"they make {count:,} trials, and a sweep may have {MAX_TRIALS}. Take some values out.")
    names = {path: ".".join(keys_of(path)) for path in parameters}
    for (path, name), (other, other_name) in itertools.permutations(names.items(), 2):
        if f"{other_name}.".startswith(f"{name}."):
            raise _invalid(f"{other[:100]} is also set by {path[:100]}. Keep one of them.")
    for path, values in parameters.items():
        if any(value in values[:place] for place, value in enumerate(values)):
            raise _invalid(f"{path[:100]} has a value twice. Take one out.")
        if not _SWEPT.fullmatch(names[path]):
            _with_settings(spec, {path: values[0]}, spec.output.location)  # which names a path that is no field
            raise _invalid(
                f"{path[:100]} is the same for all trials. A sweep may vary optimizer, training, lora, the task's own "
                "section, model.config and the weights of data.train."
            )


def _check_comparable(trial: Trial, first: Spec) -> None:
    own = trial.spec
    if (own.inputs(), own.functions) != (first.inputs(), first.functions) or _servers(own) != _servers(first):
        problem = "it names other models, functions or servers than trial 0. Give it a job of its own."
    elif own.writes_whole_model != first.writes_whole_model or bool(own.lora) != bool(first.lora):
        problem = "it would leave another kind of result than trial 0. Give it a job of its own."
    elif own.training.seed != first.training.seed and own.data.validation_fraction:
        problem = "its seed would hold out other rows than trial 0's. Name the rows in data.validation."
    else:
        return
    raise _invalid(f"{trial}: {problem}")


def _servers(spec: Spec) -> object:
    return spec.grpo and spec.grpo.uses_vllm and (spec.grpo.rollouts.gpus, spec.grpo.rollouts.image)


def trials_of(spec: Spec) -> list[Trial]:
    """Raises a Failure. Paths count in the alphabet's order, which is the order that the API server stores."""
    if not spec.sweep:
        return []
    parameters = dict(sorted(spec.sweep.parameters.items()))
    _check_paths(spec, parameters)
    trials = []
    for number, values in enumerate(itertools.product(*parameters.values())):
        settings = dict(zip(parameters, values, strict=True))
        location = f"{spec.output.location.rstrip('/')}/trials/{number}"
        trials.append(Trial(number, settings, _with_settings(spec, settings, location)))
        _check_comparable(trials[-1], trials[0].spec)
    return trials


def unlike_trials(spec: Spec) -> list[Trial]:
    """Of those that differ only in their optimizer, and so need the same data and memory, the first."""
    keyed = ((each.spec.model_dump_json(exclude={"optimizer", "output"}), each) for each in reversed(trials_of(spec)))
    return sorted(dict(keyed).values(), key=lambda each: each.number)
