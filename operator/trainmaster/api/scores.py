"""The names of the scores that a spec will give, so that a mistyped one is refused before anything is trained."""

import difflib
import re
from typing import get_args

from trainmaster.api.evaluation import AnswerMetric
from trainmaster.api.fields import keys_of
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.api.tasks import KTO_SCORES, TASK_KINDS

_OF_EXPERTS = ("balancingLoss", "maxExpertLoad")


def score_name(stated: str) -> str:
    """`validationLoss`, as metrics.jsonl has it, is `loss`."""
    return re.sub(r"^validation([A-Z])(?=[^/]*$)", lambda found: found[1].lower(), stated)


def lower_is_better(name: str) -> bool:
    return name.lower().endswith(("loss", "load", "unduecalls", "meanabsoluteerror"))


def of_each_set(spec: Spec, names: list[str]) -> list[str]:
    sets = dict.fromkeys(entry.name for entry in spec.data.validation or () if entry.name)
    return [*names, *(f"{own}/{name}" for own in sets for name in names)]


def answer_scores(spec: Spec) -> list[str]:
    if not ((settings := spec.evaluation.generate) and spec.kind.has_answers):
        return []
    return [*settings.metrics, *["undueCalls"] * ("toolCall" in settings.metrics), *settings.function_names]


def _validation_scores(spec: Spec) -> list[str]:
    if spec.grpo and spec.scored_task == "grpo":
        return ["reward", *(f"rewards/{name}" for name in spec.grpo.reward_names)]
    if spec.preference and spec.preference.loss == "kto":
        return [*KTO_SCORES, *_OF_EXPERTS]
    kinds = TASK_KINDS.values() if spec.is_untold else [spec.kind]
    return [*dict.fromkeys(name for kind in kinds for name in kind.scores), *_OF_EXPERTS]


def _varies_its_loss(spec: Spec) -> bool:
    paths = (keys_of(path) for path in (spec.sweep.parameters if spec.sweep else ()))
    return any(keys[:1] in (["preference"], ["distillation"]) for keys in paths)


def sweep_metric(spec: Spec) -> str:
    if spec.sweep and spec.sweep.metric:
        return score_name(spec.sweep.metric)
    if _varies_its_loss(spec):
        return "hardLoss" if spec.distillation else "logRatioMargin" if spec.reads_ratings else "rewardAccuracy"
    return "reward" if spec.grpo else "loss"


def check_scores(spec: Spec) -> None:
    def refuse(field: str, problem: str) -> Failure:
        return Failure(Reason.INVALID_SPEC, f"spec.{field}: {problem}")

    of_answers, of_validation = answer_scores(spec), _validation_scores(spec)
    for name in spec.evaluation.generate.function_names if spec.evaluation.generate and of_answers else ():
        if of_answers.count(name) > 1 or (name in of_validation and not spec.is_untold):
            raise refuse("evaluation.generate.functions", f"another score is called {name} too. Rename the function.")
    known, required = of_each_set(spec, [*of_answers, *of_validation]), spec.evaluation.require or {}
    asked = {f"evaluation.require.{name[:128]}": score_name(name) for name in required}
    if spec.is_untold and not spec.evaluation.generate:  # it may yet get them from the job that trained its model
        known += of_each_set(spec, [*get_args(AnswerMetric), "reward"])
        known += asked.values() if any(each.scheme == "job" for each in spec.inputs()) else ()
    for field, name in (asked | ({"sweep.metric": sweep_metric(spec)} if spec.sweep else {})).items():
        if name not in known:
            near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name[:128], known, n=1))
            listed = ", ".join(each for each in known if not each.endswith(_OF_EXPERTS))[:500]
            raise refuse(
                field, f"this job has no score {name[:128]}.{near} It has {listed}; evaluation.generate adds more."
            )
    for name in (name for name, each in required.items() if each.better and not spec.kind.trains):
        raise refuse(
            f"evaluation.require.{name}.better", "nothing is trained, so there is no before. Use atLeast or atMost."
        )
    if _varies_its_loss(spec) and sweep_metric(spec).rpartition("/")[2] in (
        "loss",
        "preferenceLoss",
        "softLoss",
        "rewardMargin",
    ):
        raise refuse("sweep.metric", "the trials define it differently, so it cannot compare them. Leave it out.")
