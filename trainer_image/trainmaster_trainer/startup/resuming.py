"""Decides where a launch goes on from, and says so when that is not where the run had got to."""

from collections.abc import Callable
from dataclasses import replace

from trainmaster.api.base import Json
from trainmaster_trainer.output.checkpoints import CheckpointStore, LoopState, Saved
from trainmaster_trainer.output.record import history_up_to
from trainmaster_trainer.training.corpus import Corpus


def examples_drawn(state: LoopState, run: Json, corpus: Corpus) -> int:
    """The first release did not store it, but its settings tell."""
    if state.examples is not None:
        return state.examples
    whole = state.step * corpus.batch_size
    training = next((entry["spec"]["training"] for entry in history_up_to(run, state.step)[-1:]), {"maxSteps": 1})
    planned = whole if training.get("maxSteps") else training.get("epochs", 1) * corpus.train.epoch_size
    return planned if whole - corpus.batch_size < planned < whole else whole


def choose_checkpoint(
    store: CheckpointStore, corpus: Corpus, run: Json, exported_step: int, logged_step: int, warn: Callable[[str], None]
) -> tuple[Saved | None, Corpus]:
    """With the corpus as it must be read from there on."""
    saved = store.newest_intact(warn)
    step = saved.state.step if saved else 0
    if exported_step > step:
        start = f"goes back to step {step + 1}" if step else "starts again from step 1"
        warn(
            f"The output holds a result of step {exported_step}, but no checkpoint of it, so training {start}. That "
            "result stays until the new one is whole. To build on it instead, name it as model.source of a new job."
        )
    elif logged_step and not step:
        warn(f"No checkpoint of the {logged_step} steps so far exists, so training starts again from step 1.")
    if saved is None or (left := corpus.examples_after(step) - examples_drawn(saved.state, run, corpus)) <= 0:
        return saved, corpus
    # The run was made longer after it ended on a short step. That step is done again whole, or the next catches up.
    if earlier := store.step_back():
        return earlier, corpus
    return saved, replace(corpus, left_over=(step + 1, left))
