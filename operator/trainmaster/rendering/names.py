"""Names and labels of a job's children."""

import hashlib
import re

from trainmaster.api.base import Json
from trainmaster.api.job import GROUP, Metadata
from trainmaster.api.status import SPARE_KEYS

UID_LABEL = f"{GROUP}/job-uid"
NAME_LABEL = f"{GROUP}/job-name"
ATTEMPT_LABEL = f"{GROUP}/attempt"
GANG_LABEL = f"{GROUP}/gang-scheduler"
NODES_ANNOTATION = f"{GROUP}/nodes"
REPLICA_INDEX = "training.kubeflow.org/replica-index"
CONTAINER = "pytorch"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

# A DNS label holds 63 characters, and a PyTorchJob adds up to "-worker-4094".
_MAX_CHILD_NAME = 51


def attempt_word(key: int) -> str:
    """Preparations have negative keys."""
    return f"spare-{key - SPARE_KEYS}" if key > SPARE_KEYS else str(key) if key >= 0 else f"prepare{key}"


def attempt_key(word: str) -> int:
    if re.fullmatch(r"spare-[0-9]{1,9}", word):
        return SPARE_KEYS + int(word.removeprefix("spare-"))
    return int(word.removeprefix("prepare")) if re.fullmatch(r"(prepare-)?[0-9]{1,9}", word) else 0


def child_name(job: Metadata, attempt: int) -> str:
    """A DNS-1035 label that no other job or attempt has."""
    digest = hashlib.sha256(f"{job.name}/{job.uid}".encode()).hexdigest()[:8]
    suffix = f"-{digest}-{attempt_word(attempt)}"
    stem = re.sub(r"^(?=\d)", "t", job.name.replace(".", "-"))
    return stem[: _MAX_CHILD_NAME - len(suffix)].rstrip("-") + suffix


def attempt_labels(job: Metadata, attempt: int) -> dict[str, str]:
    return {UID_LABEL: job.uid, NAME_LABEL: job.name[:63].rstrip("-."), ATTEMPT_LABEL: attempt_word(attempt)}


def chosen_labels(labels: dict[str, str], keys: list[str]) -> dict[str, str]:
    """No others are inherited: a GitOps tool prunes what carries its labels and is not in git."""
    return {key: labels[key] for key in keys if key in labels}


def node_rank(metadata: Json) -> int:
    """Of a pod of either launcher."""
    index = metadata.get("annotations", {}).get(COMPLETION_INDEX) or metadata["labels"].get(REPLICA_INDEX)
    # A pod template may set these to anything.
    return int(index) if re.fullmatch(r"[0-9]{1,6}", index or "") else 0
