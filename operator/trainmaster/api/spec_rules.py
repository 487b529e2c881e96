"""The constraints across the spec's sections."""

from collections.abc import Callable
from typing import Any

from trainmaster.api.base import Rule, at_most_one

_EVALUATES = "(has(self.task) && self.task == 'evaluate')"


def _needs_validation(field: str, condition: str, is_set: Callable[[Any], object]) -> Rule:
    tests = [
        f"has(self.{field.partition('.')[0]})",
        f"has(self.{field})",
        *([f"self.{field} {condition}"] if condition else []),
    ]
    return Rule(
        field,
        "there is nothing to validate on; set data.validation or data.validationFraction",
        f"!({' && '.join(tests)}) || has(self.data.validation) || has(self.data.validationFraction)",
        lambda spec: not is_set(spec) or spec.data.validation or spec.data.validation_fraction,
    )


def _goes_with(section: str, task: str) -> Rule:
    return Rule(
        section,
        f"task: {task} and {section} go together",
        f"{_EVALUATES} || has(self.{section}) == (has(self.task) && self.task == '{task}')",
        lambda spec: spec.task == "evaluate" or (getattr(spec, section) is not None) == (spec.task == task),
    )


SPEC_RULES = (
    Rule(
        "promptLearning",
        "task: prompt-learning and promptLearning go together",
        "has(self.promptLearning) == (has(self.task) && self.task == 'prompt-learning')",
        lambda spec: (spec.prompt_learning is not None) == (spec.task == "prompt-learning"),
    ),
    Rule(
        "preference",
        "it needs task: preference",
        "!has(self.preference) || (has(self.task) && self.task in ['preference', 'evaluate'])",
        lambda spec: spec.preference is None or spec.task in ("preference", "evaluate"),
    ),
    _goes_with("distillation", "distill"),
    _goes_with("grpo", "grpo"),
    Rule(
        "data.train",
        "set either train or mock",
        f"{_EVALUATES} || has(self.data.train) != (has(self.data.mock) && self.data.mock)",
        lambda spec: spec.task == "evaluate" or bool(spec.data.train) != spec.data.mock,
    ),
    Rule(
        "data.validation",
        "task: evaluate scores data.validation, and takes neither train nor testFraction",
        f"!{_EVALUATES} || (has(self.data.validation) && !has(self.data.train) && !has(self.data.testFraction))",
        lambda spec: (
            spec.task != "evaluate" or (spec.data.validation and not (spec.data.train or spec.data.test_fraction))
        ),
    ),
    Rule(
        "evaluation.task",
        "it needs task: evaluate",
        f"{_EVALUATES} || !has(self.evaluation) || !has(self.evaluation.task)",
        lambda spec: spec.task == "evaluate" or not spec.evaluation.task,
    ),
    Rule(
        "sweep",
        "a sweep trains, and compares its trials on data.validation or data.validationFraction",
        f"!has(self.sweep) || (!{_EVALUATES} && (has(self.data.validation) || has(self.data.validationFraction)))",
        lambda spec: (
            not spec.sweep or (spec.task != "evaluate" and (spec.data.validation or spec.data.validation_fraction))
        ),
    ),
    Rule(
        "sweep.stopEarly",
        "trials go on from their checkpoints. Enable those, or set this to false",
        "!has(self.sweep) || (has(self.sweep.stopEarly) && !self.sweep.stopEarly) || !has(self.checkpoints)"
        " || !has(self.checkpoints.enabled) || self.checkpoints.enabled",
        lambda spec: not (spec.sweep and spec.sweep.stop_early) or spec.checkpoints.enabled,
    ),
    at_most_one("prompt_learning", "lora"),
    Rule(
        "data.mock",
        "mock data needs task: pretrain and training.maxSteps",
        "!has(self.data.mock) || !self.data.mock"
        " || (has(self.task) && self.task == 'pretrain' && has(self.training) && has(self.training.maxSteps))",
        lambda spec: not spec.data.mock or (spec.task == "pretrain" and spec.training.max_steps),
    ),
    Rule(
        "training.precision",
        "a t4 has no bf16; use fp16-mixed",
        "!(has(self.resources) && has(self.resources.gpu) && has(self.resources.gpu.type)"
        " && self.resources.gpu.type == 't4' && has(self.training) && has(self.training.precision)"
        " && self.training.precision == 'bf16-mixed')",
        lambda spec: (
            not (spec.resources.gpu and spec.resources.gpu.type == "t4" and spec.training.precision == "bf16-mixed")
        ),
    ),
    _needs_validation("evaluation.everySteps", "", lambda spec: spec.evaluation.every_steps),
    _needs_validation("evaluation.earlyStopping", "", lambda spec: spec.evaluation.early_stopping),
    _needs_validation("evaluation.generate", "", lambda spec: spec.evaluation.generate),
    _needs_validation("evaluation.require", "", lambda spec: spec.evaluation.require),
    _needs_validation("checkpoints.keepBest", "> 0", lambda spec: spec.checkpoints.keep_best),
    _needs_validation("output.export", "== 'best'", lambda spec: spec.output.export == "best"),
    Rule(
        "output.export",
        "the best weights are read from a checkpoint, so checkpoints must be enabled",
        "!has(self.output.export) || self.output.export != 'best' || !has(self.checkpoints)"
        " || !has(self.checkpoints.enabled) || self.checkpoints.enabled",
        lambda spec: spec.output.export != "best" or spec.checkpoints.enabled,
    ),
)
