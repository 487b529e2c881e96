"""Picks one of the ways in which a job could run."""

from dataclasses import replace

from trainmaster.api.spec import Spec
from trainmaster.api.units import format_bytes
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.layout import Layout, check_layout, stated_layout
from trainmaster.planning.memory import footprint
from trainmaster.planning.search import fastest_first, leanest_choice, working_layouts
from trainmaster.planning.shapes import Shape
from trainmaster.planning.verdict import is_tight
from trainmaster.planning.workload import Choice, Workload


def layouts_to_try(spec: Spec, shape: Shape | None, hardware: Hardware) -> list[Layout]:
    layouts = working_layouts(spec, shape, hardware) if shape and shape.understood else []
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


def choose(work: Workload, layouts: list[Layout], hardware: Hardware) -> tuple[Choice, str]:
    """The fastest that fits, and why it is that one."""
    # A layout that is short of memory at its leanest need not be tried in all its other forms.
    roomy = [layout for layout in layouts if has_room(work, layout, hardware)]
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
