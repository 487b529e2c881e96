"""Decides whether ranks that have failed are started again within their pods, which keeps the GPUs."""

import contextlib

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Outcome, Report
from trainmaster.api.spec import Spec
from trainmaster.planning.plan import Planner
from trainmaster.planning.stepping_down import can_step_down
from trainmaster_trainer.runtime.channel import LaunchOptions

# Not a GPU's fault: that wants another node.
_CURED_BY_A_RESTART = (Reason.CRASHED, Reason.STALLED, Reason.COLLECTIVE_FAILED, Reason.STORAGE_UNREACHABLE)


class RestartPolicy:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._saved_step = 0
        self._since_save = 0
        self._signatures: set[str] = set()

    def first_options(self, last_step: int) -> LaunchOptions:
        """With the variables of the layout that the ranks will most likely choose."""
        with contextlib.suppress(Failure):  # the ranks will name it
            return LaunchOptions(last_step=last_step, variables=Planner.of(self._spec).verdict().plan.variables or {})
        return LaunchOptions(last_step=last_step)

    def judged(self, cause: Outcome) -> Outcome:
        """Once for each end of the ranks."""
        if cause.signature in self._signatures:
            return cause.as_recurring()
        self._signatures.update(filter(None, [cause.signature]))
        return cause

    def next_options(self, options: LaunchOptions, cause: Outcome, report: Report) -> LaunchOptions | None:
        last_step = report.progress.step if report.progress else options.last_step
        again = options.model_copy(update={"restarts": options.restarts + 1, "last_step": last_step})
        if cause.cause is Reason.GPU_OUT_OF_MEMORY and report.plan and can_step_down(self._spec, report.plan):
            return again.model_copy(update={"steps_down": (report.plan.steps_down or 0) + 1})
        if cause.cause is Reason.COMPILE_FAILED and self._spec.training.compile is None and not options.compile_failure:
            why = cause.message.rpartition(". Set training.compile")[0]
            return again.model_copy(update={"compile_failure": why[:300], "steps_down": 0})
        if cause.cause is Reason.REPLANNED and report.plan and (report.plan.variables or {}) != options.variables:
            return again.model_copy(update={"variables": report.plan.variables or {}})
        saved = report.checkpoints.latest.step if report.checkpoints and report.checkpoints.latest else 0
        if saved != self._saved_step:  # a sweep goes back, to another trial
            self._saved_step, self._since_save = saved, 0
        if cause.final or cause.cause not in _CURED_BY_A_RESTART:
            return None
        if self._since_save >= self._spec.run_policy.restarts_in_place:
            return None
        self._since_save += 1
        return again
