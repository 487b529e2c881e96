"""Logs to MLflow from a thread, so that a slow or absent server holds no step up."""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.recipe import Mlflow
from trainmaster_trainer.output.settings import flat_settings

_TAG = "trainmaster.run"
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
_BATCH, _MOST_WAITING = 1000, 1_000_000  # metrics
_PAUSE_SECONDS, _FINISH_SECONDS = 2, 15
_STATUS = {Reason.COMPLETED: "FINISHED", Reason.PREEMPTED: "KILLED"}


class MlflowTracker:
    def __init__(self, settings: Mlflow, identity: str, record: Json, name: str, warn: Callable[[str], None]) -> None:
        if not (uri := settings.uri or os.environ.get("MLFLOW_TRACKING_URI")):
            raise Failure(Reason.INVALID_SPEC, "spec.tracking.mlflow.uri: set it, or MLFLOW_TRACKING_URI in env.")
        os.environ.update(_DEFAULTS | dict(os.environ))
        import mlflow

        self._mlflow, self._client, self._warn = mlflow, mlflow.MlflowClient(uri), warn
        self._settings, self._identity, self._record, self._name = settings, identity, record, settings.name or name
        self._waiting: deque[Any] = deque(maxlen=_MOST_WAITING)
        self._run, self._end, self._has_warned, self._ending = "", "", False, threading.Event()
        try:
            self._open()
        except mlflow.MlflowException as error:
            if error.get_http_status_code() in (401, 403):
                advice = "Put MLFLOW_TRACKING_TOKEN, or its USERNAME and PASSWORD, in a Secret named in envFrom."
                raise Failure(
                    Reason.BAD_CREDENTIALS, f"spec.tracking.mlflow: the server refused access. {advice}"
                ) from error
            self._note(error)
        self._sender = threading.Thread(target=self._send_until_the_end, name="mlflow", daemon=True)
        self._sender.start()

    def _note(self, error: Exception) -> None:
        if not self._has_warned:
            self._warn(f"MLflow takes no metrics now. Training goes on, and they are sent later. ({str(error)[:200]})")
        self._has_warned = True

    def _open(self) -> None:
        client, known = self._client, self._client.get_experiment_by_name(self._settings.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self._settings.experiment)
        if runs := client.search_runs([experiment], f"tags.`{_TAG}` = '{self._identity}'", max_results=1):
            client.update_run(run := runs[0].info.run_id, "RUNNING")
        else:  # a parameter cannot be changed, so they are the first launch's
            run = client.create_run(experiment, tags={_TAG: self._identity}, run_name=self._name).info.run_id
            values = flat_settings(self._record["spec"], depth=2).items()
            client.log_batch(
                run, params=[self._mlflow.entities.Param(key, json.dumps(value)[:500]) for key, value in values]
            )
        self._run = run

    def log(self, scalars: Json, step: int) -> None:
        now = round(time.time() * 1000)
        self._waiting.extend(self._mlflow.entities.Metric(key, value, now, step) for key, value in scalars.items())

    def _send_until_the_end(self) -> None:
        is_last = False
        while not is_last:
            is_last, batch = self._ending.wait(_PAUSE_SECONDS), []
            try:
                if not self._run:
                    self._open()
                while batch := [self._waiting.popleft() for _ in range(min(_BATCH, len(self._waiting)))]:
                    self._client.log_batch(self._run, batch)
                if is_last:
                    self._client.set_terminated(self._run, self._end)
            except Exception as error:  # nothing of a tracker's may end the training
                self._waiting.extendleft(reversed(batch))
                self._note(error)

    def finish(self, reason: Reason) -> None:
        self._end = _STATUS.get(reason, "FAILED")
        self._ending.set()
        self._sender.join(_FINISH_SECONDS)
