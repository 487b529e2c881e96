"""What to give up when a plan has run out of memory."""

from dataclasses import replace
from typing import cast

from trainmaster.api.placement import Engine
from trainmaster.api.recipe import Recomputation
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.layout import stated_layout
from trainmaster.planning.search import RECOMPUTATIONS
from trainmaster.planning.workload import Choice


def smaller(spec: Spec, choice: Choice) -> Choice | None:
    """The next thing to try when memory has run out. It changes nothing that the user has stated."""
    if choice.rows_at_once > 1:  # whether sampling or training ran out is not known, so both give way
        fewer = replace(choice, rows_at_once=1)
        return replace(smaller(spec, fewer) or fewer, rows_at_once=choice.rows_at_once // 2)
    if choice.micro_batch_size > 1 and not spec.training.micro_batch_size:
        return replace(choice, micro_batch_size=choice.micro_batch_size // 2)
    if choice.keep_gathered and not spec.parallelism.keep_gathered:
        return replace(choice, keep_gathered=False)
    if choice.recomputation in RECOMPUTATIONS[:-1] and not spec.training.activation_checkpointing:
        return replace(choice, recomputation=RECOMPUTATIONS[RECOMPUTATIONS.index(choice.recomputation) + 1])
    # Within a stated limit on host memory there may be no room for these.
    if choice.layout.engine == "fsdp2" and spec.resources.gpu and spec.resources.memory is None:
        if choice.recomputation == "full" and not spec.training.activation_checkpointing:
            return replace(choice, recomputation="offloaded")
        if not choice.offload_optimizer and spec.optimizer.offload is None and not spec.freezes_model:
            return replace(choice, offload_optimizer=True)
    return None


def can_step_down(spec: Spec, plan: Plan) -> bool:
    recomputation = cast(Recomputation, plan.activation_checkpointing)
    rows = (plan.rollouts and plan.rollouts.rows_at_once) or 1
    layout = replace(stated_layout(spec), engine=cast(Engine, plan.engine))
    choice = Choice(layout, plan.micro_batch_size, recomputation, plan.keep_gathered, rows, plan.offload_optimizer)
    return smaller(spec, choice) is not None


def describe_choice(choice: Choice) -> str:
    return (
        f"microBatchSize {choice.micro_batch_size}, activationCheckpointing {choice.recomputation} and "
        f"keepGathered {str(choice.keep_gathered).lower()}{', with optimizer.offload' * choice.offload_optimizer}"
    )
