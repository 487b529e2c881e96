"""A run in MLflow."""

import json
import os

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
_STATUS = {Reason.COMPLETED: "FINISHED", Reason.PREEMPTED: "KILLED"}


class MlflowRun:
    service = "MLflow"

    def __init__(self, settings: Mlflow, identity: str, record: Json, name: str) -> None:
        if not (uri := settings.uri or os.environ.get("MLFLOW_TRACKING_URI")):
            raise Failure(Reason.INVALID_SPEC, "spec.tracking.mlflow.uri: set it, or MLFLOW_TRACKING_URI in env.")
        os.environ.update(_DEFAULTS | dict(os.environ))
        import mlflow

        self._mlflow, self._uri, self._experiment = mlflow, uri, settings.experiment
        self._identity, self._spec, self._name = identity, record["spec"], name

    def open(self) -> None:
        try:
            self._client = self._mlflow.MlflowClient(self._uri)  # for a database, this already connects
            self._run = self._find_or_create()
        except self._mlflow.MlflowException as error:
            if error.get_http_status_code() not in (401, 403):
                raise
            advice = "Put MLFLOW_TRACKING_TOKEN, or its USERNAME and PASSWORD, in a Secret named in envFrom."
            raise Failure(
                Reason.BAD_CREDENTIALS, f"spec.tracking.mlflow: the server refused access. {advice}"
            ) from error

    def _find_or_create(self) -> str:
        client, known = self._client, self._client.get_experiment_by_name(self._experiment)
        experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        if runs := client.search_runs([experiment], f"tags.`{_TAG}` = '{self._identity}'", max_results=1):
            client.update_run(run := runs[0].info.run_id, "RUNNING")
        else:  # a parameter cannot be changed, so they are the first launch's
            run = client.create_run(experiment, tags={_TAG: self._identity}, run_name=self._name).info.run_id
            values = flat_settings(self._spec, depth=2).items()
            client.log_batch(
                run, params=[self._mlflow.entities.Param(key, json.dumps(value)[:500]) for key, value in values]
            )
        return run

    def send(self, entries: list[tuple[Json, int, float]]) -> None:
        metrics = [
            self._mlflow.entities.Metric(key, value, round(time * 1000), step)
            for scalars, step, time in entries
            for key, value in scalars.items()
        ]
        self._client.log_batch(self._run, metrics)

    def close(self, reason: Reason) -> None:
        self._client.set_terminated(self._run, _STATUS.get(reason, "FAILED"))
