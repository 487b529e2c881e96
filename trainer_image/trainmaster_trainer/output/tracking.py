"""Weights & Biases."""

import hashlib
import json
from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.storage.paths import StoragePath


class WandbTracker:
    def __init__(self, run: Any, folder: StoragePath) -> None:
        self._run, self._folder = run, folder
        # Its own step counter refuses to go back, which a run that resumes from a checkpoint does.
        run.define_metric("*", step_metric="step")

    def log(self, scalars: Json, step: int) -> None:
        self._run.log(scalars | {"step": step})

    def finish(self) -> None:
        self._run.finish()
        self._folder.publish()


def start_tracker(spec: Spec, record: Json, root: StoragePath) -> WandbTracker | None:
    if not (settings := spec.tracking.wandb):
        return None
    import wandb

    folder = root / "tracking"
    try:
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or root.name,
            # All attempts of one run add to one chart.
            id=hashlib.sha256(json.dumps([root.location, record["fingerprint"]]).encode()).hexdigest()[:16],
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
