"""Weights & Biases, and what all trackers have in common."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, Protocol

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.recipe import Wandb
from trainmaster.api.spec import Spec
from trainmaster_trainer.output.mlflow_tracking import MlflowTracker
from trainmaster_trainer.storage.paths import StoragePath


class Tracker(Protocol):
    def log(self, scalars: Json, step: int) -> None: ...

    def finish(self, reason: Reason) -> None: ...


class Trackers(list[Tracker]):
    """Those of rank 0."""

    def start(self, spec: Spec, record: Json, root: StoragePath, warn: Callable[[str], None]) -> None:
        # All attempts of one run add to one chart.
        identity = hashlib.sha256(json.dumps([root.location, record["fingerprint"]]).encode()).hexdigest()[:16]
        if spec.tracking.wandb:
            self.append(_start_wandb(spec.tracking.wandb, identity, record, root))
        if spec.tracking.mlflow:
            self.append(MlflowTracker(spec.tracking.mlflow, identity, record, root.name, warn))

    def log(self, scalars: Json, step: int) -> None:
        for tracker in self:
            tracker.log(scalars, step)

    def finish(self, reason: Reason) -> None:
        while self:
            self.pop().finish(reason)


class WandbTracker:
    def __init__(self, run: Any, folder: StoragePath) -> None:
        self._run, self._folder = run, folder
        # Its own step counter refuses to go back, which a run that resumes from a checkpoint does.
        run.define_metric("*", step_metric="step")

    def log(self, scalars: Json, step: int) -> None:
        self._run.log(scalars | {"step": step})

    def finish(self, reason: Reason) -> None:
        if reason in (Reason.COMPLETED, Reason.PREEMPTED):  # else the storage may be what has failed
            self._run.finish()
            self._folder.publish()


def _start_wandb(settings: Wandb, identity: str, record: Json, root: StoragePath) -> WandbTracker:
    import wandb

    folder = root / "tracking"
    try:
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or root.name,
            id=identity,
            resume="allow",
            dir=folder.staging(),
            config={key: record[key] for key in ("spec", "plan", "schedule")},
            settings=wandb.Settings(console="off", silent=True, symlink=False),
        )
    except (wandb.errors.AuthenticationError, wandb.errors.UsageError) as error:
        raise Failure(
            Reason.BAD_CREDENTIALS,
            f"spec.tracking.wandb: {error} Put WANDB_API_KEY in a Secret named in envFrom, or set WANDB_MODE=offline.",
        ) from error
    return WandbTracker(run, folder)
