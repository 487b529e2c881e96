"""What a plan will take in memory and disk, and whether the hardware has that."""

from dataclasses import asdict, dataclass, field

from trainmaster.api.recipe import Precision
from trainmaster.api.report import MemoryParts, Plan
from trainmaster.api.spec import Spec
from trainmaster.api.units import amount, format_bytes, format_duration, seconds
from trainmaster.planning.environment import layout_variables
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.memory import footprint, reserved_bytes
from trainmaster.planning.needs import needs_of
from trainmaster.planning.shapes import Shape
from trainmaster.planning.sharing import obstacle_to_sharing
from trainmaster.planning.workload import Choice, Workload

_SAFE_SHARE = 0.92  # of the memory; the rest is for the allocator's waste and the estimate's error
_RESERVABLE = 0.97  # of the memory, since that estimate has the waste in it
_ESTIMATE_FLOOR = 0.9  # of an estimate, which may be a tenth too high


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    fits: bool = True  # false only if it surely cannot
    warnings: list[str] = field(default_factory=list)
    is_close: bool = False


def plan_of(
    spec: Spec, shape: Shape | None, hardware: Hardware, choice: Choice, length: int, precision: Precision, why: str
) -> Plan:
    resources, obstacle = spec.resources, obstacle_to_sharing(spec, shape, choice.layout.engine)
    return Plan(
        **asdict(choice.layout),
        gpus=resources.gpus,
        data_parallel=resources.ranks // choice.layout.model_ranks,
        keep_gathered=choice.keep_gathered,
        offload_optimizer=choice.offload_optimizer,
        sequence_length=length,
        micro_batch_size=choice.micro_batch_size,
        precision=precision,
        activation_checkpointing=choice.recomputation,
        share_prefixes=obstacle is None,
        why_not_shared=obstacle,
        compiled=spec.compiles,
        variables=(layout_variables(choice.layout, hardware.card) or None) if resources.gpu else None,
        why=why,
    )


def add_estimates(plan: Plan, work: Workload, choice: Choice, hardware: Hardware) -> Verdict:
    spec, capacity, memory = work.spec, hardware.memory, footprint(work, choice)
    needs, warnings = needs_of(work, choice, memory.total), []
    plan.parameters, plan.trained_parameters = work.shape.parameters, work.trained_parameters
    plan.memory_per_gpu = format_bytes(memory.total)
    plan.memory_available = format_bytes(capacity) if capacity else None
    plan.memory_bytes = MemoryParts(**{name: min(round(size), 2**62) for name, size in memory._asdict().items()})
    plan.host_memory, plan.disk = format_bytes(needs.host_bytes), format_bytes(needs.disk_bytes)
    plan.reserved_bytes = min(round(reserved_bytes(work, choice)), 2**62) if spec.resources.gpu else None
    plan.pinned_memory = format_bytes(needs.pinned_bytes) if needs.pinned_bytes else None
    if spec.checkpoints.enabled and spec.kind.trains:
        plan.checkpoint_size, plan.save_time = (
            format_bytes(needs.checkpoint_bytes),
            format_duration(needs.save_seconds),
        )
        plan.save_fits_grace_period = needs.save_seconds < seconds(spec.run_policy.grace_period)
        if not plan.save_fits_grace_period:
            warnings.append(
                f"A save of {plan.checkpoint_size} may take {plan.save_time}, so a preemption could lose the steps "
                f"since the last one. Raise runPolicy.gracePeriod, which is {spec.run_policy.grace_period}."
            )
    if spec.resources.gpu and spec.resources.memory and amount(spec.resources.memory) < needs.host_bytes:
        warnings.append(
            f"Each pod may need {plan.host_memory} of host memory. Raise resources.memory, or set "
            "checkpoints.background to false."
        )
    is_close = is_tight(work, choice, hardware, memory.total)
    fits = capacity is None or _ESTIMATE_FLOOR * memory.total <= capacity
    if is_close and fits:
        warnings.append(f"Memory is tight: {shortage(plan, hardware)} It may run out; more GPUs would help.")
    return Verdict(plan, fits, warnings, is_close)


def is_tight(work: Workload, choice: Choice, hardware: Hardware, allocated: float) -> bool:
    if (capacity := hardware.memory) is None:
        return False
    if allocated > _SAFE_SHARE * capacity:
        return True
    return work.spec.resources.gpu is not None and reserved_bytes(work, choice) > _RESERVABLE * capacity


def shortage(plan: Plan, hardware: Hardware) -> str:
    cached = f" ({format_bytes(plan.reserved_bytes)} with the allocator's cache)" if plan.reserved_bytes else ""
    return f"a rank needs about {plan.memory_per_gpu}{cached}, and {hardware.name} has {plan.memory_available}."
