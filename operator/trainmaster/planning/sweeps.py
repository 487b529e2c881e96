"""Plans every trial of a sweep, and says at which steps the trials are compared."""

import math
from collections.abc import Callable
from statistics import fmean

from trainmaster.api.reasons import Failure
from trainmaster.api.scores import check_scores
from trainmaster.api.spec import Spec
from trainmaster.api.trials import trials_of, unlike_trials
from trainmaster.api.units import amount, format_bytes
from trainmaster.planning.cost import duration_of, set_time
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.planning.verdict import Verdict

_MOST_HALVINGS = 3  # earlier than an eighth of a run, its warm-up would decide


def rungs(trials: int, stop_early: bool) -> list[tuple[float, int]]:
    """For each comparison, the share of its steps that a trial has taken by then, and how many trials get there."""
    halvings = min(_MOST_HALVINGS, (trials - 1).bit_length()) * stop_early
    return [(2.0 ** (rung - halvings), math.ceil(trials / 2**rung)) for rung in range(halvings + 1)]


def whole_runs(spec: Spec) -> float:
    """How many the job's steps add up to."""
    if not spec.sweep:
        return 1
    ladder = [(0.0, 0), *rungs(len(trials_of(spec)), spec.sweep.stop_early)]
    return sum((share - ladder[place][0]) * trials for place, (share, trials) in enumerate(ladder[1:]))


def plan_trials(spec: Spec, plan: Callable[[Spec], Verdict]) -> Verdict:
    """For a job without a sweep, its own verdict. Otherwise the heaviest trial's, with the totals and disk of all."""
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
    plans, count, runs = [each.plan for each in verdicts], len(trials_of(spec)), whole_runs(spec)
    total = heaviest.plan.model_copy()
    if total.host_memory:
        total.host_memory = format_bytes(max(amount(each.host_memory or 0) for each in plans))
        total.disk = format_bytes(count * max(amount(each.disk or 0) for each in plans))
    # Which trials go on is not known yet, so each counts as the average one.
    if total.estimated_time:
        set_time(total, runs * fmean(map(duration_of, plans)))
    total.steps = total.steps and round(runs * fmean(each.steps or 0 for each in plans))
    total.tokens = total.tokens and round(runs * fmean(each.tokens or 0 for each in plans))
    total.examples = total.epoch_examples = None
    total.tokens_exact = False if total.tokens else None
    warnings = [*ineffective_fields(spec), *(text for each in (heaviest, *verdicts) for text in each.warnings)]
    return Verdict(total, heaviest.fits, list(dict.fromkeys(warnings))[:8], heaviest.is_close)
