"""What Kueue is told of a job."""

import hashlib
import json

from trainmaster.api.job import Metadata
from trainmaster.api.status import Attempt
from trainmaster.rendering.namespace import Namespace

PREFIX = "kueue.x-k8s.io/"
TOPOLOGY_PREFIX = f"{PREFIX}podset-"


def is_held(attempt: Attempt, namespace: Namespace) -> bool:
    """Whether its pods must wait until Kueue admits them."""
    return attempt.queue is not None and namespace.has_kueue


def queue_labels(job: Metadata) -> dict[str, str]:
    return {key: value for key, value in job.labels.items() if key.startswith(PREFIX)}


def place_labels(job: Metadata) -> dict[str, str]:
    """Those that hold for a preparation too. The others describe the training."""
    return {key: job.labels[key] for key in (f"{PREFIX}queue-name", f"{PREFIX}priority-class") if key in job.labels}


def topology_annotations(job: Metadata) -> dict[str, str]:
    """Kueue reads these from the pod template."""
    return {key: value for key, value in job.annotations.items() if key.startswith(TOPOLOGY_PREFIX)}


def provisioning_annotations(job: Metadata) -> dict[str, str]:
    """And these from the child. Its others are left out: they would let it start fewer pods than the job needs."""
    return {key: value for key, value in job.annotations.items() if key.startswith(f"provreq.{PREFIX}")}


def queue_digest(job: Metadata) -> str:
    told = [queue_labels(job), topology_annotations(job), provisioning_annotations(job)]
    return hashlib.sha256(json.dumps(told, sort_keys=True).encode()).hexdigest()[:8]
