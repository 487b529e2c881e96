"""The progress metrics, which both the operator and the trainer expose."""

from collections.abc import Iterator

from pydantic.alias_generators import to_snake

from trainmaster.api.report import TrainerStatus

PROGRESS_GAUGES = {
    "step": "The last finished step.",
    "max_steps": "The step at which the run ends.",
    "loss": "Training loss of the last step.",
    "validation_loss": "The latest validation loss.",
    "reward": "Mean reward of the last step's answers.",
    "completion_length": "Their mean length in tokens.",
    "entropy": "The mean entropy of their tokens, in nats.",
    "tokens_per_second": "Real tokens per second, over all ranks.",
    "mfu": "The model's FLOP/s as a share of the GPUs' bf16 peak.",
    "step_seconds": "Mean time of the recent steps.",
    "data_wait_seconds": "The part of a step's time that rank 0 waited for data.",
    "peak_memory_bytes": "The most memory that rank 0 has held, on its GPU if it has one.",
    "lost_steps": "Finished steps that had to be done again after faults.",
    "checkpoint_step": "Step of the latest committed checkpoint.",
}
_OF_ROLLOUTS = ("reward", "completionLength", "entropy")


def progress_values(status: TrainerStatus) -> Iterator[tuple[str, float]]:
    values = status.progress.model_dump() if status.progress else {}
    values |= {to_snake(name): value for name, value in (values.get("metrics") or {}).items() if name in _OF_ROLLOUTS}
    values["lost_steps"] = status.lost_steps
    if status.checkpoints and status.checkpoints.latest:
        values["checkpoint_step"] = status.checkpoints.latest.step
    return ((name, values[name]) for name in PROGRESS_GAUGES if values.get(name) is not None)


SCORE_GAUGE = "A validation metric or a score of evaluation.generate, before or after training."
SCORE_LABELS = ["metric", "when"]


def score_values(status: TrainerStatus) -> Iterator[tuple[list[str], float]]:
    for when in ("before", "after"):
        for metric, value in (getattr(status.evaluation, when, None) or {}).items():
            yield [metric, when], value
