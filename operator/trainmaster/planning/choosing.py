"""Picks one of the ways in which a job could run."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from trainmaster.api.spec import Spec
from trainmaster.api.units import amount, format_bytes
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.layout import Layout, check_layout, stated_layout
from trainmaster.planning.memory import footprint
from trainmaster.planning.needs import needs_of
from trainmaster.planning.search import fastest_first, leanest_choice, working_layouts
from trainmaster.planning.shapes import Shape
from trainmaster.planning.verdict import is_tight
from trainmaster.planning.workload import Choice, Workload

_TINY_SHARE = 0.125  # of a card, for a model's whole training state


def layouts_to_try(spec: Spec, shape: Shape | None, hardware: Hardware, length: int) -> list[Layout]:
    layouts = working_layouts(spec, shape, hardware, length) if shape and shape.understood else []
    if not layouts or not (spec.resources.gpu and hardware.memory):
        # With nothing to search by, the stated layout stands, on whichever engine may run it.
        stated = stated_layout(spec)
        plain = [each for each in layouts if replace(each, engine=stated.engine, sequence=stated.sequence) == stated]
        layouts = plain or (layouts if spec.resources.gpu else []) or [stated]
        check_layout(spec, layouts[0], shape)
    return layouts


def has_room(work: Workload, layout: Layout, hardware: Hardware) -> bool:
    choice = leanest_choice(work.spec, layout)
    return not is_tight(work, choice, hardware, footprint(work, choice).total)


def _plain_if_tiny(work: Workload, layouts: list[Layout], hardware: Hardware) -> list[Layout]:
    """Splitting small matrices costs more in launches and waits than the model of speed can see."""
    plain = [each for each in layouts if each.engine == "fsdp2" and each.tensor == each.expert == 1]
    is_tiny = 16 * work.shape.parameters <= _TINY_SHARE * (hardware.memory or 0)
    return plain if is_tiny and plain else layouts


def _offloading(work: Workload) -> Iterator[Workload]:
    """The job with more and more in host memory, as far as the spec leaves that open."""
    spec, optimizers, trainings = work.spec, [work.spec.optimizer], [work.spec.training]
    if spec.optimizer.offload is None:
        optimizers.append(spec.optimizer.model_copy(update={"offload": True}))
    if spec.training.activation_checkpointing is None:
        trainings.append(spec.training.model_copy(update={"activation_checkpointing": "offloaded"}))
    for training, optimizer in list(itertools.product(trainings, optimizers))[1:]:
        yield replace(work, spec=spec.model_copy(update={"training": training, "optimizer": optimizer}))


def with_needed_offloading(work: Workload, layouts: list[Layout], hardware: Hardware) -> tuple[Workload, list[Layout]]:
    """Offloading is a last resort: it is slow, and a node may lack the host memory that a pod then asks for."""
    resources, capacity = work.spec.resources, hardware.memory

    def least(each: Workload, layout: Layout) -> float:
        return footprint(each, leanest_choice(each.spec, layout)).total

    def host_suffices(each: Workload, layout: Layout) -> bool:
        needed = needs_of(each, leanest_choice(each.spec, layout), 0).host_bytes
        return resources.memory is None or needed <= amount(resources.memory)

    if not (capacity and resources.gpu and work.spec.kind.trains) or any(
        least(work, each) <= capacity for each in layouts
    ):
        return work, layouts
    for offloaded in _offloading(work):
        able = [each for each in layouts if each.engine == "fsdp2" and host_suffices(offloaded, each)]
        if any(has_room(offloaded, layout, hardware) for layout in able):
            return offloaded, able
    return work, layouts


def choose(work: Workload, layouts: list[Layout], hardware: Hardware) -> tuple[Choice, str]:
    """The fastest that fits, and why it is that one."""
    work, layouts = with_needed_offloading(work, layouts, hardware)
    # A layout that is short of memory at its leanest need not be tried in all its other forms.
    roomy = _plain_if_tiny(work, [layout for layout in layouts if has_room(work, layout, hardware)], hardware)
    tightest = sorted(layouts, key=lambda layout: footprint(work, leanest_choice(work.spec, layout)).total)[:8]
    choices = fastest_first(work, roomy or tightest, hardware)
    if hardware.memory is None:
        return choices[0], "The memory at hand is not known, so the plan is the plainest that suits the spec."
    totals = []
    for number, choice in enumerate(choices):
        totals.append(footprint(work, choice).total)
        if is_tight(work, choice, hardware, totals[-1]):
            continue
        if len(choices) == 1:
            return choice, "The spec leaves nothing to choose."
        faster = f" The {number} ahead of it need {format_bytes(min(totals[:-1]))} or more." if number else ""
        return (
            choice,
            f"Of {len(choices)} ways to run it, this is the fastest that fits with room to spare.{faster}",
        )
    least = choices[totals.index(min(totals))]
    return least, f"Of {len(choices)} ways to run it none has room to spare, and this one takes the least memory."
