"""Whether the rewards still teach anything. They do only where the answers to one prompt differ in reward."""

import math

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.output.checkpoints import RewardHistory

_LEAST_STEPS, _LEAST_ROWS = 20, 128


def patience(spec: Spec) -> int:
    assert spec.grpo
    return spec.grpo.patience_steps or max(_LEAST_STEPS, math.ceil(_LEAST_ROWS / spec.training.global_batch_size))


def after_step(history: RewardHistory | None, reward: float, has_signal: bool) -> RewardHistory:
    before = history or RewardHistory(first=reward)
    if has_signal:
        return RewardHistory(first=before.first, has_had_signal=True)
    return before.model_copy(update={"idle_steps": before.idle_steps + 1, "idle_sum": before.idle_sum + reward})


def has_converged(history: RewardHistory | None, spec: Spec) -> bool:
    """It has learned, and its answers now earn the same each time. The model is then as good as it will get."""
    if not (history and history.has_had_signal and history.idle_steps >= patience(spec)):
        return False
    return history.idle_sum / history.idle_steps > history.first


def check_signal(history: RewardHistory, spec: Spec, is_last_step: bool, cut_share: float) -> None:
    has_given_up = history.idle_steps >= patience(spec) and not has_converged(history, spec)
    if has_given_up or (is_last_step and not history.has_had_signal):
        cut = f" {cut_share:.0%} of the last answers were cut off: raise grpo.maxNewTokens." if cut_share > 0.5 else ""
        raise Failure(
            Reason.NO_REWARD_SIGNAL,
            f"In the last {history.idle_steps} steps no answers to one prompt differed in reward (the mean was "
            f"{history.idle_sum / history.idle_steps:.4g}), so nothing was learned.{cut} Check the rewards against "
            "the report's answers, give part credit, raise grpo.temperature, or begin with task: sft.",
        )
