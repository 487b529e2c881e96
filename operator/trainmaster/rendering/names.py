"""Names and labels of a job's children."""

import hashlib
import re

from trainmaster.api.job import GROUP, Metadata
from trainmaster.api.status import SPARE_KEYS

UID_LABEL = f"{GROUP}/job-uid"
NAME_LABEL = f"{GROUP}/job-name"
ATTEMPT_LABEL = f"{GROUP}/attempt"
GANG_LABEL = f"{GROUP}/gang-scheduler"
NODES_ANNOTATION = f"{GROUP}/nodes"
CONTAINER = "pytorch"
RENDEZVOUS_PORT = 23456
LONGEST_CHILD_NAME = 51  # a DNS label holds 63 characters, and launchers add to it


def attempt_word(key: int) -> str:
    """Preparations have negative keys."""
    return f"spare-{key - SPARE_KEYS}" if key > SPARE_KEYS else str(key) if key >= 0 else f"prepare{key}"


def attempt_key(word: str) -> int:
    if re.fullmatch(r"spare-[0-9]{1,9}", word):
        return SPARE_KEYS + int(word.removeprefix("spare-"))
    return int(word.removeprefix("prepare")) if re.fullmatch(r"(prepare-)?[0-9]{1,9}", word) else 0


def child_name(job: Metadata, attempt: int, longest: int = LONGEST_CHILD_NAME) -> str:
    """A DNS-1035 label that no other job or attempt has."""
    digest = hashlib.sha256(f"{job.name}/{job.uid}".encode()).hexdigest()[:8]
    suffix = f"-{digest}-{attempt_word(attempt)}"
    stem = re.sub(r"^(?=\d)", "t", job.name.replace(".", "-"))
    return stem[: longest - len(suffix)].rstrip("-") + suffix


def attempt_labels(job: Metadata, attempt: int) -> dict[str, str]:
    return {UID_LABEL: job.uid, NAME_LABEL: job.name[:63].rstrip("-."), ATTEMPT_LABEL: attempt_word(attempt)}


def chosen_labels(labels: dict[str, str], keys: list[str]) -> dict[str, str]:
    """No others are inherited: a GitOps tool prunes what carries its labels and is not in git."""
    return {key: labels[key] for key in keys if key in labels}
