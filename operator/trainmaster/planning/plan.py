"""Fills in what the user left out of a job's layout, and says whether it fits."""

from dataclasses import asdict, dataclass, field, replace

from trainmaster.api.inputs import Model
from trainmaster.api.placement import Engine
from trainmaster.api.reasons import Failure
from trainmaster.api.recipe import Precision
from trainmaster.api.report import MemoryParts, Plan
from trainmaster.api.spec import Spec
from trainmaster.api.units import amount, format_bytes, format_duration, seconds
from trainmaster.planning.environment import layout_variables
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.planning.known_models import expected_shape
from trainmaster.planning.layout import Layout, check_layout, stated_layout
from trainmaster.planning.memory import footprint, reserved_bytes
from trainmaster.planning.needs import needs_of
from trainmaster.planning.search import RECOMPUTATIONS, fastest_first, leanest_choice, plain_choice, working_layouts
from trainmaster.planning.shapes import Shape, check_limits
from trainmaster.planning.sharing import obstacle_to_sharing
from trainmaster.planning.speed import step_seconds
from trainmaster.planning.templates import check_prompt_learning
from trainmaster.planning.workload import Choice, Workload

DEFAULT_SEQUENCE_LENGTH = 2048
_SAFE_SHARE = 0.92  # of the memory; the rest is for the allocator's waste and the estimate's error
_RESERVABLE = 0.97  # of the memory, since that estimate has the waste in it
_ESTIMATE_FLOOR = 0.9  # of an estimate, which may be a tenth too high


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    fits: bool = True  # false only if it surely cannot
    warnings: list[str] = field(default_factory=list)
    is_close: bool = False


@dataclass(frozen=True)
class Planner:
    spec: Spec
    shape: Shape | None
    hardware: Hardware
    typical_length: int | None = None  # of an example, once the data has been read
    teacher: Shape | None = None

    @classmethod
    def of(cls, spec: Spec) -> "Planner":
        """From the spec alone."""
        teacher = expected_shape(Model(source=spec.distillation.teacher.source)) if spec.distillation else None
        return cls(spec, expected_shape(spec.model), Hardware.stated(spec.resources), teacher=teacher)

    def keeping(self, engine: str) -> "Planner":
        """For a run that has checkpoints, which only the engine that wrote them can read."""
        kept: tuple[Engine, ...] = ("megatron",) if engine == "megatron" else ("fsdp2",)
        return replace(self, hardware=replace(self.hardware, engines=kept))

    def uncompiled(self) -> "Planner":
        training = self.spec.training.model_copy(update={"compile": False})
        return replace(self, spec=self.spec.model_copy(update={"training": training}))

    @property
    def length(self) -> int:
        limit = (self.shape and self.shape.positions) or DEFAULT_SEQUENCE_LENGTH
        return self.spec.training.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, limit)

    @property
    def precision(self) -> Precision:
        on_gpu: Precision = "bf16-mixed" if self.hardware.has_bf16 else "fp16-mixed"
        return self.spec.training.precision or (on_gpu if self.spec.resources.gpu else "fp32")

    def _workload(self) -> Workload | None:
        if not (self.shape and self.shape.understood):
            return None
        shape, teacher = self.shape, self.teacher if self.teacher and self.teacher.understood else None
        if self.spec.kind.classifies:  # it has no output embeddings of its own
            shape = replace(shape, config=shape.config | {"tie_word_embeddings": True})
        return Workload(self.spec, shape, self.length, self.precision, self.typical_length or self.length, teacher)

    def _layouts(self) -> list[Layout]:
        spec, shape = self.spec, self.shape
        layouts = working_layouts(spec, shape, self.hardware) if shape and shape.understood else []
        if not layouts or not (spec.resources.gpu and self.hardware.memory):
            # With nothing to search by, the stated layout stands, on whichever engine may run it.
            stated = stated_layout(spec)
            plain = [
                each for each in layouts if replace(each, engine=stated.engine, sequence=stated.sequence) == stated
            ]
            layouts = plain or (layouts if spec.resources.gpu else []) or [stated]
            check_layout(spec, layouts[0], shape)
        return layouts

    def has_room(self) -> bool:
        """Whether some way to run it fits with room to spare. Much quicker than finding the fastest."""
        try:
            layouts, work = self._layouts(), self._workload()
        except Failure:
            return False
        return work is None or any(self._has_room(work, layout) for layout in layouts)

    def _has_room(self, work: Workload, layout: Layout) -> bool:
        choice = leanest_choice(self.spec, layout)
        return not self._is_close(work, choice, footprint(work, choice).total)

    def verdict(self, steps_down: int = 0) -> Verdict:
        """Raises a Failure if no layout obeys the engines' rules. `steps_down`: how often memory has run out."""
        spec, shape = self.spec, self.shape
        check_limits(spec.model.config)
        check_prompt_learning(spec, self.length)
        layouts, work = self._layouts(), self._workload()
        if work:
            choice, why = self._search(work, layouts)
        else:
            choice = plain_choice(spec, layouts[0], self.length)
            why = (
                f"A {shape.kind[:40]} model must be measured by the trainer, so its fit is not checked here."
                if shape
                else "The model's sizes are not known without its config.json, so its fit is not checked here."
            )
        for _ in range(steps_down):
            choice = smaller(spec, choice) or choice
        if steps_down:
            why = "The first plan ran out of memory, so this one takes less."
        verdict = (
            self._with_estimates(work, choice, self._plan(choice, why)) if work else Verdict(self._plan(choice, why))
        )
        verdict.warnings.extend(ineffective_fields(spec))
        if doubt := self._doubt(work):
            verdict.warnings.append(f"Whether it fits has not been checked: {doubt}.")
        verdict.plan.checked = doubt is None
        if spec.training.share_prefixes and verdict.plan.why_not_shared:
            verdict.warnings.append(f"spec.training.sharePrefixes has no effect: {verdict.plan.why_not_shared}.")
        if steps_down:
            verdict.plan.steps_down = steps_down
            verdict.warnings.append(f"Ran out of GPU memory, and stepped down to {_passes(choice)}.")
        return verdict

    def _doubt(self, work: Workload | None) -> str | None:
        if work is None or (self.spec.distillation and not work.teacher):
            whose = "teacher's" if work else "model's"
            return f"the {whose} sizes are not known here. The trainer checks before it fetches any weights"
        if self.spec.resources.gpu and self.hardware.memory is None:
            return "the card is not known. Set resources.gpu.type"
        return None

    def _search(self, work: Workload, layouts: list[Layout]) -> tuple[Choice, str]:
        # A layout that is short of memory at its leanest need not be tried in all its other forms.
        roomy = [layout for layout in layouts if self._has_room(work, layout)]
        tightest = sorted(layouts, key=lambda layout: footprint(work, leanest_choice(self.spec, layout)).total)[:8]
        choices = fastest_first(work, roomy or tightest, self.hardware)
        if self.hardware.memory is None:
            return choices[0], "The memory at hand is not known, so the plan is the plainest that suits the spec."
        totals = []
        for number, choice in enumerate(choices):
            totals.append(footprint(work, choice).total)
            if self._is_close(work, choice, totals[-1]):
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

    def _is_close(self, work: Workload, choice: Choice, allocated: float) -> bool:
        if (capacity := self.hardware.memory) is None:
            return False
        if allocated > _SAFE_SHARE * capacity:
            return True
        return self.spec.resources.gpu is not None and reserved_bytes(work, choice) > _RESERVABLE * capacity

    def _plan(self, choice: Choice, why: str) -> Plan:
        resources, obstacle = self.spec.resources, obstacle_to_sharing(self.spec, self.shape, choice.layout.engine)
        return Plan(
            **asdict(choice.layout),
            gpus=resources.ranks if resources.gpu else 0,
            data_parallel=resources.ranks // choice.layout.model_ranks,
            keep_gathered=choice.keep_gathered,
            sequence_length=self.length,
            micro_batch_size=choice.micro_batch_size,
            precision=self.precision,
            activation_checkpointing=choice.recomputation,
            share_prefixes=obstacle is None,
            why_not_shared=obstacle,
            compiled=self.spec.compiles,
            variables=(layout_variables(choice.layout, self.hardware.card) or None) if resources.gpu else None,
            why=why,
        )

    def _with_estimates(self, work: Workload, choice: Choice, plan: Plan) -> Verdict:
        spec, capacity, memory = self.spec, self.hardware.memory, footprint(work, choice)
        needs, warnings = needs_of(work, choice, memory.total), []
        plan.parameters, plan.trained_parameters = work.shape.parameters, work.trained_parameters
        plan.memory_per_gpu = format_bytes(memory.total)
        plan.memory_available = format_bytes(capacity) if capacity else None
        plan.memory_bytes = MemoryParts(**{name: min(round(size), 2**62) for name, size in memory._asdict().items()})
        plan.host_memory, plan.disk = format_bytes(needs.host_bytes), format_bytes(needs.disk_bytes)
        plan.reserved_bytes = min(round(reserved_bytes(work, choice)), 2**62) if spec.resources.gpu else None
        plan.pinned_memory = format_bytes(needs.pinned_bytes) if needs.pinned_bytes else None
        if spec.checkpoints.enabled:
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
        if self.hardware.card and spec.training.max_steps:
            duration = spec.training.max_steps * step_seconds(work, choice, self.hardware.card)
            plan.estimated_time, plan.gpu_hours = format_duration(duration), round(duration * plan.gpus / 3600, 2)
        if spec.resources.gpu and spec.resources.memory and amount(spec.resources.memory) < needs.host_bytes:
            warnings.append(
                f"Each pod may need {plan.host_memory} of host memory. Raise resources.memory, or set "
                "checkpoints.background to false."
            )
        is_close = self._is_close(work, choice, memory.total)
        fits = capacity is None or _ESTIMATE_FLOOR * memory.total <= capacity
        if is_close and fits:
            warnings.append(f"Memory is tight: {shortage(plan, self.hardware)} It may run out; more GPUs would help.")
        return Verdict(plan, fits, warnings, is_close)


def shortage(plan: Plan, hardware: Hardware) -> str:
    cached = f" ({format_bytes(plan.reserved_bytes)} with the allocator's cache)" if plan.reserved_bytes else ""
    return f"a rank needs about {plan.memory_per_gpu}{cached}, and {hardware.name} has {plan.memory_available}."


def _passes(choice: Choice) -> str:
    return (
        f"microBatchSize {choice.micro_batch_size}, activationCheckpointing {choice.recomputation} and "
        f"keepGathered {str(choice.keep_gathered).lower()}"
    )


def smaller(spec: Spec, choice: Choice) -> Choice | None:
    """The next thing to try when memory has run out. It changes nothing that the user has stated."""
    if choice.micro_batch_size > 1 and not spec.training.micro_batch_size:
        return replace(choice, micro_batch_size=choice.micro_batch_size // 2)
    if choice.keep_gathered and not spec.parallelism.keep_gathered:
        return replace(choice, keep_gathered=False)
    if choice.recomputation != "full" and not spec.training.activation_checkpointing:
        return replace(choice, recomputation=RECOMPUTATIONS[RECOMPUTATIONS.index(choice.recomputation) + 1])
    return None


def can_step_down(spec: Spec, plan: Plan) -> bool:
    recomputation = next(mode for mode in RECOMPUTATIONS if mode == plan.activation_checkpointing)
    return (
        smaller(spec, Choice(stated_layout(spec), plan.micro_batch_size, recomputation, plan.keep_gathered)) is not None
    )
