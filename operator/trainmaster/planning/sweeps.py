"""Plans every trial of a sweep, and says at which steps the trials are compared."""

import math
from collections.abc import Callable

from trainmaster.api.reasons import Failure
from trainmaster.api.scores import check_scores
from trainmaster.api.spec import Spec
from trainmaster.api.trials import trials_of, unlike_trials
from trainmaster.api.units import amount, format_bytes, format_duration, seconds
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.planning.verdict import Verdict

_MOST_HALVINGS = 3  # earlier than an eighth of a run, its warm-up would decide


def rungs(trials: int, stop_early: bool) -> list[tuple[float, int]]:
    """For each comparison, the share of its steps that a trial has taken by then, and how many trials get there."""
    halvings = min(_MOST_HALVINGS, (trials - 1).bit_length()) * stop_early
    return [(2.0 ** (rung - halvings), math.ceil(trials / 2**rung)) for rung in range(halvings + 1)]


def plan_trials(spec: Spec, plan: Callable[[Spec], Verdict]) -> Verdict:
    """For a job without a sweep, its own verdict. Otherwise the heaviest trial's, with the time and disk of all."""
    if not spec.sweep:
        return plan(spec)
    check_scores(spec)
    verdicts = []
    for trial in unlike_trials(spec):
        try:
            verdicts.append(plan(trial.spec))
        except Failure as failure:
            raise trial.blamed(failure) from failure
    heaviest = max(verdicts, key=lambda each: (not each.fits, amount(each.plan.memory_per_gpu or 0)))
    plans, count = [each.plan for each in verdicts], len(trials_of(spec))
    ladder = [(0.0, 0), *rungs(count, spec.sweep.stop_early)]
    runs = sum((share - ladder[place][0]) * trials for place, (share, trials) in enumerate(ladder[1:]))
    total = heaviest.plan.model_copy()
    if total.host_memory:
        total.host_memory = format_bytes(max(amount(each.host_memory or 0) for each in plans))
        total.disk = format_bytes(count * max(amount(each.disk or 0) for each in plans))
    if total.estimated_time:
        duration = runs * sum(seconds(each.estimated_time or "0s") for each in plans) / len(plans)
        total.estimated_time, total.gpu_hours = format_duration(duration), round(duration * total.gpus / 3600, 2)
    warnings = [*ineffective_fields(spec), *(text for each in (heaviest, *verdicts) for text in each.warnings)]
    return Verdict(total, heaviest.fits, list(dict.fromkeys(warnings))[:8], heaviest.is_close)
