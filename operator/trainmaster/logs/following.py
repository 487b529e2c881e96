"""One node's log in each attempt of a job, between lines that say how each began and ended."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.kept_logs import KeptLog
from trainmaster.api.reasons import Reason
from trainmaster.api.status import Attempt, Preparation, Status
from trainmaster.logs.reader_pod import Unreadable, read_through, reader_pod
from trainmaster.rendering.launchers import node_rank
from trainmaster.rendering.names import ATTEMPT_LABEL, CONTAINER, UID_LABEL, attempt_word

_POLL_SECONDS = 1.0
# From an output's location and a job's UID, the logs in it. None if it cannot be reached from here.
ReadHere = Callable[[str, str], list[KeptLog] | None]


def has_ended(body: Json, status: Status) -> bool:
    return status.finished and status.observed_generation == body["metadata"]["generation"]


def _title(attempt: Attempt) -> str:
    return f"{'Preparation' if isinstance(attempt, Preparation) else 'Attempt'} {attempt.number}"


def _place_of(attempt: Attempt) -> tuple[int, bool]:
    """As its pods know it."""
    return (attempt.after_attempt + 1, True) if isinstance(attempt, Preparation) else (attempt.number, False)


@dataclass
class JobLog:
    kube: api.Kube
    read_job: Callable[[], Json]
    node: int
    read_here: ReadHere
    _fetched: list[KeptLog] = field(default_factory=list)
    _problem: str | None = None  # why a reader pod failed; a second would too

    def lines(self, follow: bool) -> Iterator[str]:
        announced, read, closed = set[int](), set[tuple[int, int | None]](), set[int]()
        while True:
            status = Status.model_validate((body := self.read_job()).get("status", {}))
            attempts = sorted(filter(None, [status.preparation, *status.attempts]), key=lambda each: each.created_at)
            for attempt in (attempt for attempt in attempts if attempt.key not in closed):
                # After its queue has taken it back, an attempt has new pods.
                admission, is_saving = (attempt.key, attempt.requeues), attempt.requeues and not attempt.started_at
                if is_new := attempt.key not in announced:
                    announced.add(attempt.key)
                    yield f"--- {_title(attempt)}"
                lines = None if admission in read or is_saving else self._of_pod(body, attempt, follow)
                is_gone = bool(attempt.reason and not lines and admission not in read)
                if is_gone or (is_new and attempt.requeues):
                    yield from self._kept(body, status, attempt, is_new or not attempt.requeues, is_gone)
                if lines:
                    read.add(admission)
                    yield from lines
                if attempt.reason:
                    closed.add(attempt.key)
                    yield f"--- {_title(attempt)} ended. {attempt.reason}: {attempt.message}"
            if not status.last_attempt and (not follow or has_ended(body, status)):
                yield f"--- No attempt has been made. {status.reason}: {status.message}"
            if not follow or has_ended(body, status):
                return
            time.sleep(_POLL_SECONDS)

    def _of_pod(self, job: Json, attempt: Attempt, follow: bool) -> Iterator[str] | None:
        if self.node >= attempt.nodes:
            return iter([f"--- It has nodes 0 to {attempt.nodes - 1} only."])
        namespace = job["metadata"]["namespace"]
        selector = f"{UID_LABEL}={job['metadata']['uid']},{ATTEMPT_LABEL}={attempt_word(attempt.key)}"
        for pod in self.kube.find(api.PODS, namespace, labelSelector=selector):
            states = [each.get("state", {}) for each in pod["status"].get("containerStatuses", ())]
            if node_rank(pod["metadata"]) == self.node and any("waiting" not in state for state in states):
                try:
                    return self.kube.log_lines(namespace, pod["metadata"]["name"], CONTAINER, follow)
                except api.ApiError as error:
                    if error.status in (401, 403):
                        raise
        return None  # it has not started, has just gone, or is on a lost node

    def _kept(self, job: Json, status: Status, attempt: Attempt, earlier: bool, last: bool) -> Iterator[str]:
        """Of the pods that its queue has taken back, of its last ones, or of both."""
        logs = self.read_here(attempt.output, job["metadata"]["uid"])
        # A preparation that went well is not worth a pod. Nor are pods that could not start: it might not either.
        if logs is None and attempt.reason != Reason.PREPARED and (attempt.started_at or attempt.requeues):
            logs = self._fetch(job, status, attempt)
        since = attempt.pods_created_at if attempt.started_at else None

        def is_wanted(log: KeptLog) -> bool:
            is_last = since and log.origin.started_at and log.origin.started_at >= since
            return (earlier and last) or (last if is_last else earlier)

        own = [each for each in logs or () if (each.origin.attempt, each.origin.is_preparation) == _place_of(attempt)]
        for log in filter(is_wanted, own):
            yield from log.text.removesuffix("\n").split("\n")
        if logs is None:
            why = f" It could not be read from here: {self._problem}" if self._problem else ""
            yield f"--- Its pods are gone. Any log of theirs is in {attempt.output}/logs.{why}"
        elif not own:
            yield "--- Its pods are gone, and left no log."

    def _fetch(self, body: Json, status: Status, attempt: Attempt) -> list[KeptLog] | None:
        number = _place_of(attempt)[0]
        if not (status.pod_identity and not self._problem):
            return None
        if not any(each.origin.attempt == number for each in self._fetched):
            job = TrainingJob.model_validate(body)
            try:
                self._fetched = read_through(
                    self.kube, reader_pod(job, status.pod_identity, attempt.output, self.node, number)
                )
            except Unreadable as error:
                self._problem = str(error)
                return None
        return self._fetched
