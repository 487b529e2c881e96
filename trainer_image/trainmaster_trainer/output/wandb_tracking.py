"""A run in Weights & Biases."""

import re
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.recipe import Wandb

# The client raises the same CommError for these as for an outage.
_DELETED, _REFUSED = "previously created and deleted", re.compile(r"(error|HTTP) 40[13]\b")


class WandbRun:
    service = "Weights & Biases"

    def __init__(self, settings: Wandb, identity: str, record: Json, name: str, folder: Path) -> None:
        import wandb

        self._wandb, self._identity, self._deleted = wandb, identity, 0
        self._arguments = {
            "project": settings.project,
            "entity": settings.entity,
            "name": name,
            "resume": "allow",
            "dir": folder,
            "config": {key: record[key] for key in ("spec", "plan", "schedule")},
        }

    def open(self) -> None:
        while not self._start():
            # A deleted run's id can never be used again. Every attempt counts up to the same free one.
            self._deleted += 1
        # Its own step counter refuses to go back, which a run that resumes from a checkpoint does.
        self._run.define_metric("*", step_metric="step")

    def _start(self) -> bool:
        """False if the run of this id was deleted."""
        wandb, suffix = self._wandb, f"-{self._deleted}" if self._deleted else ""
        settings = wandb.Settings(console="off", silent=True, symlink=False)
        try:
            self._run = wandb.init(id=self._identity + suffix, settings=settings, **self._arguments)
        except Exception as error:
            wandb.teardown()  # or its service would keep the id as in use, and refuse every later try
            is_refused = isinstance(error, wandb.errors.AuthenticationError | wandb.errors.UsageError)
            if is_refused or _REFUSED.search(str(error)):
                advice = "Put a WANDB_API_KEY that may write there in a Secret in envFrom, or set WANDB_MODE=offline."
                raise Failure(Reason.BAD_CREDENTIALS, f"spec.tracking.wandb: {str(error)[:400]} {advice}") from error
            if _DELETED in str(error):
                return False
            raise
        return True

    def send(self, entries: list[tuple[Json, int, float]]) -> None:
        for scalars, step, _ in entries:
            self._run.log(scalars | {"step": step})

    def close(self, reason: Reason) -> None:
        if reason in (Reason.COMPLETED, Reason.PREEMPTED):  # it takes seconds, which a restart should not wait
            self._run.finish()
