"""Prometheus metrics. Per-job series are read from the cache at each scrape, so they go when the job does."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import ValidationError

from trainmaster.api.base import Json
from trainmaster.api.gauges import PROGRESS_GAUGES, SCORE_GAUGE, SCORE_LABELS, progress_values, score_values
from trainmaster.api.site import Sites
from trainmaster.api.status import Status
from trainmaster.reconcile.accounts import gpu_seconds_by_stage, seconds_held
from trainmaster.rendering.names import chosen_labels

RECONCILE_SECONDS = Histogram("trainmaster_reconcile_duration_seconds", "Time taken by one reconcile of one job.")
RECONCILE_ERRORS = Counter("trainmaster_reconcile_errors", "Reconciles that failed and were retried.")
QUEUE_DEPTH = Gauge("trainmaster_reconcile_queue_depth", "Jobs that wait for a reconcile.")
ACTIVE = Gauge("trainmaster_operator_active", "1 on the operator that acts, 0 on one that stands by.")

_GAUGES = PROGRESS_GAUGES | {
    "gpus": "GPUs that the job's running pods hold.",
    "attempts": "Attempts made so far.",
    "restarts": "Times that its pods were replaced, and restarts within them.",
    "goodput": "Share of the time that pods ran which went into steps that were kept.",
    "gpu_seconds": "Time for which the job has held GPUs, summed over them.",
    "checkpoint_age_seconds": "While it runs: time since its latest checkpoint, or its pods' start if later.",
}
_LABELS = ["namespace", "name"]


def job_values(status: Status, now: datetime) -> dict[str, float]:
    values, live = dict(progress_values(status)), status.live_attempt
    values["attempts"] = status.last_training.number if status.last_training else 0
    values["restarts"] = status.restarts
    values["gpu_seconds"] = status.gpu_seconds + (live.gpus * seconds_held(live, now) if live else 0)
    if status.goodput is not None:
        values["goodput"] = status.goodput
    if not (live and live.started_at and live is status.last_training):
        return values | {"gpus": 0, "tokens_per_second": 0} | ({"mfu": 0} if "mfu" in values else {})
    latest = status.checkpoints.latest if status.checkpoints else None
    safe_since = max(filter(None, [live.started_at, latest.saved_at if latest else None]))
    return values | {"gpus": live.gpus, "checkpoint_age_seconds": max(0, (now - safe_since).total_seconds())}


class JobCollector(Collector):
    def __init__(self, jobs: Callable[[], Iterable[Json]], sites: Sites | None = None) -> None:
        self._jobs, self._sites = jobs, sites or Sites()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        phase = GaugeMetricFamily("trainmaster_job_phase", "1 for the job's present phase.", labels=[*_LABELS, "phase"])
        gauges = {
            name: GaugeMetricFamily(f"trainmaster_job_{name}", text, labels=_LABELS) for name, text in _GAUGES.items()
        }
        scores = GaugeMetricFamily("trainmaster_job_score", SCORE_GAUGE, labels=_LABELS + SCORE_LABELS)
        chosen = GaugeMetricFamily("trainmaster_job_labels", "1, with the job's chosen labels as label_NAME.")
        stages = GaugeMetricFamily(
            "trainmaster_job_stage_gpu_seconds",
            "The job's GPU-seconds, by what they went into.",
            labels=[*_LABELS, "stage"],
        )
        now = datetime.now(UTC)
        for job in self._jobs():
            try:
                status = Status.model_validate(job.get("status", {}))
            except ValidationError:
                continue  # its reconciles fail and are counted; the other jobs' series must not go with it
            labels = [job["metadata"]["namespace"], job["metadata"]["name"]]
            phase.add_metric([*labels, status.phase], 1)
            found = chosen_labels(job["metadata"].get("labels", {}), self._sites.of(labels[0]).labels)
            named = {"label_" + re.sub(r"\W", "_", key): value for key, value in found.items()}
            chosen.add_sample(chosen.name, dict(zip(_LABELS, labels, strict=True)) | named, 1)
            for name, value in job_values(status, now).items():
                gauges[name].add_metric(labels, value)
            for stage, value in gpu_seconds_by_stage(status, status.live_attempt, now).items():
                stages.add_metric([*labels, stage], value)
            for own, value in score_values(status):
                scores.add_metric(labels + own, value)
        yield phase
        yield scores
        yield chosen
        yield stages
        yield from gauges.values()
