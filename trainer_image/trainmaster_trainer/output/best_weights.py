"""`output.export: best`: goes back to the checkpoint with the lowest validation loss."""

import math

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.output.metric_lines import validation_losses
from trainmaster_trainer.output.results import Results


def choose_weights(results: Results, engine: Engine, state: TrainerState) -> int:
    """Puts the weights to export into the engine, and returns their step."""
    if results.spec.output.export != "best":
        return state.step
    best = results.checkpoints.best
    step = best.state.step if best else state.step
    losses = results.world.on_leader(lambda: validation_losses(results.output.root))
    if (
        losses
        and (lowest := min(losses, key=losses.__getitem__)) != step
        and losses[lowest] < losses.get(step, math.inf)
    ):
        raise Failure(
            Reason.OUTPUT_CONFLICT,
            f"spec.output.export: the lowest validation loss was at step {lowest}, whose checkpoint was not kept. "
            "Set output.export: last, or train again in a new folder.",
        )
    if best is None or step == state.step:
        return step
    if not results.checkpoints.is_intact(best):
        raise Failure(
            Reason.CHECKPOINT_CORRUPT,
            f"The best checkpoint, {best.folder.location}, is damaged. Restore it, or set output.export to last.",
        )
    results.reporter.say(f"Exporting step {step}, whose validation loss was the lowest")
    engine.load(best.folder)
    return step
