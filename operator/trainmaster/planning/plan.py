"""Fills in what the user left out of a job's layout, and says whether it fits."""

from dataclasses import dataclass, replace

from trainmaster.api.inputs import Model
from trainmaster.api.placement import Engine
from trainmaster.api.reasons import Failure
from trainmaster.api.recipe import Precision
from trainmaster.api.scores import check_scores
from trainmaster.api.spec import Spec
from trainmaster.planning import choosing
from trainmaster.planning.cost import RowTotals, add_time, add_totals
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.images import ImageLoad
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.planning.known_models import expected_shape
from trainmaster.planning.layout import Layout
from trainmaster.planning.rollouts import check_rollouts, rollout_plan, with_rows_at_once
from trainmaster.planning.search import plain_choice
from trainmaster.planning.shapes import Shape, check_limits
from trainmaster.planning.stepping_down import describe_choice, smaller
from trainmaster.planning.templates import check_prompt_learning
from trainmaster.planning.verdict import Verdict, add_estimates, plan_of
from trainmaster.planning.workload import Workload

DEFAULT_SEQUENCE_LENGTH = 2048


@dataclass(frozen=True)
class Planner:
    spec: Spec
    shape: Shape | None
    hardware: Hardware
    typical_length: int | None = None  # of an example, once the data has been read
    teacher: Shape | None = None  # or a reward model
    images: ImageLoad | None = None
    totals: RowTotals | None = None

    @classmethod
    def of(cls, spec: Spec) -> "Planner":
        """From the spec alone."""
        teacher = expected_shape(Model(source=spec.resident_model.source)) if spec.resident_model else None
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
        usual = DEFAULT_SEQUENCE_LENGTH + self.spec.new_tokens
        return self.spec.training.sequence_length or min(usual, (self.shape and self.shape.positions) or usual)

    @property
    def precision(self) -> Precision:
        on_gpu: Precision = "bf16-mixed" if self.hardware.has_bf16 else "fp16-mixed"
        return self.spec.training.precision or (on_gpu if self.spec.resources.gpu else "fp32")

    def _workload(self) -> Workload | None:
        if not (self.shape and self.shape.understood):
            return None
        shape, teacher = self.shape, self.teacher if self.teacher and self.teacher.understood else None
        if self.spec.kind.pools:  # it has no output embeddings of its own
            shape = replace(shape, config=shape.config | {"tie_word_embeddings": True})
        typical = self.typical_length or self.length
        return Workload(self.spec, shape, self.length, self.precision, typical, teacher, self.images)

    def _layouts(self) -> list[Layout]:
        return choosing.layouts_to_try(self.spec, self.shape, self.hardware, self.length)

    def has_room(self) -> bool:
        """Whether some way to run it fits with room to spare. Much quicker than finding the fastest."""
        try:
            layouts, work = self._layouts(), self._workload()
        except Failure:
            return False
        if work is None:
            return True
        work, layouts = choosing.with_needed_offloading(work, layouts, self.hardware)
        return any(choosing.has_room(work, layout, self.hardware) for layout in layouts)

    def verdict(self, steps_down: int = 0) -> Verdict:
        """Raises a Failure if no layout obeys the engines' rules. `steps_down`: how often memory has run out."""
        spec, shape = self.spec, self.shape
        check_limits(spec.model.config)
        check_prompt_learning(spec, self.length)
        check_rollouts(spec)
        check_scores(spec)
        layouts, work = self._layouts(), self._workload()
        if work:
            choice, why = choosing.choose(work, layouts, self.hardware)
            choice = with_rows_at_once(work, choice, self.hardware)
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
        plan = plan_of(spec, shape, self.hardware, choice, self.length, self.precision, why)
        plan.images = self.images.count if self.images else None
        plan.rollouts = rollout_plan(spec, work, choice, self.hardware)
        if spec.kind.trains:
            add_totals(plan, spec, self.totals)
        if spec.kind.trains and work and self.hardware.card:
            add_time(plan, work, choice, self.hardware.card, self.totals)
        verdict = add_estimates(plan, work, choice, self.hardware) if work else Verdict(plan)
        verdict.warnings.extend(ineffective_fields(spec))
        if doubt := self._doubt(work):
            verdict.warnings.append(f"Whether it fits has not been checked: {doubt}.")
        verdict.plan.checked = doubt is None
        if spec.training.share_prefixes and verdict.plan.why_not_shared:
            verdict.warnings.append(f"spec.training.sharePrefixes has no effect: {verdict.plan.why_not_shared}.")
        if steps_down:
            verdict.plan.steps_down = steps_down
            verdict.warnings.append(f"Ran out of GPU memory, and stepped down to {describe_choice(choice)}.")
        return verdict

    def _doubt(self, work: Workload | None) -> str | None:
        if work is None or (self.spec.resident_model and not work.teacher):
            whose = "model's" if not work else "teacher's" if self.spec.distillation else "reward model's"
            return f"the {whose} sizes are not known here. The trainer checks before it fetches any weights"
        if self.spec.resources.gpu and self.hardware.memory is None:
            return "the card is not known. Set resources.gpu.type"
        return None
