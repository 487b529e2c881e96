"""The Grafana dashboard, as a table of its panels."""

from trainmaster.api.base import Json

_JOBS = '{namespace=~"$namespace", name=~"$job"}'
_JOB = "{{namespace}}/{{name}}"
_RECONCILE = "histogram_quantile(0.99, sum by (le) (rate(trainmaster_reconcile_duration_seconds_bucket[5m])))"
# Title, unit, query, legend.
_PANELS = [
    ("Jobs", "none", f"sum by (phase) (trainmaster_job_phase{_JOBS})", "{{phase}}"),
    ("GPUs held", "none", f"sum by (namespace) (trainmaster_job_gpus{_JOBS})", "{{namespace}}"),
    ("GPU-hours", "none", f"trainmaster_job_gpu_seconds{_JOBS} / 3600", _JOB),
    ("Loss", "none", f"trainmaster_job_loss{_JOBS}", _JOB),
    ("Validation loss", "none", f"trainmaster_job_validation_loss{_JOBS}", _JOB),
    ("Reward", "none", f"trainmaster_job_reward{_JOBS}", _JOB),
    ("Answer length", "short", f"trainmaster_job_completion_length{_JOBS}", _JOB),
    ("Entropy", "none", f"trainmaster_job_entropy{_JOBS}", _JOB),
    ("Progress", "percentunit", f"trainmaster_job_step{_JOBS} / trainmaster_job_max_steps", _JOB),
    ("Tokens per second", "short", f"trainmaster_job_tokens_per_second{_JOBS}", _JOB),
    ("MFU", "percentunit", f"trainmaster_job_mfu{_JOBS}", _JOB),
    ("Peak memory of rank 0", "bytes", f"trainmaster_job_peak_memory_bytes{_JOBS}", _JOB),
    ("Goodput", "percentunit", f"trainmaster_job_goodput{_JOBS}", _JOB),
    ("Restarts", "none", f"trainmaster_job_restarts{_JOBS}", _JOB),
    ("Checkpoint age", "s", f"trainmaster_job_checkpoint_age_seconds{_JOBS}", _JOB),
    ("Reconcile time, 99th percentile", "s", _RECONCILE, "operator"),
    ("Reconcile errors", "ops", "sum(rate(trainmaster_reconcile_errors_total[5m]))", "operator"),
    ("Queue depth", "none", "sum(trainmaster_reconcile_queue_depth)", "operator"),
]
_SOURCE = {"type": "prometheus", "uid": "${source}"}


def _variable(name: str, query: str) -> Json:
    every = {"includeAll": True, "multi": True, "allValue": ".*", "current": {"text": "All", "value": "$__all"}}
    return {"name": name, "type": "query", "datasource": _SOURCE, "query": query, "refresh": 2} | every


def dashboard() -> Json:
    variables = [
        {"name": "source", "type": "datasource", "query": "prometheus"},
        _variable("namespace", "label_values(trainmaster_job_phase, namespace)"),
        _variable("job", 'label_values(trainmaster_job_phase{namespace=~"$namespace"}, name)'),
    ]
    panels = [
        {
            "id": number + 1,
            "type": "timeseries",
            "title": title,
            "datasource": _SOURCE,
            "gridPos": {"x": 8 * (number % 3), "y": 8 * (number // 3), "w": 8, "h": 8},
            "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
            "targets": [{"refId": "A", "expr": query, "legendFormat": legend}],
        }
        for number, (title, unit, query, legend) in enumerate(_PANELS)
    ]
    return {
        "uid": "trainmaster",
        "title": "Trainmaster",
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": variables},
        "panels": panels,
    }
