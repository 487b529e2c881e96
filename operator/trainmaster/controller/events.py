"""Posts events from a thread of their own, so that no job waits for another's."""

import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, KIND
from trainmaster.reconcile.model import Event

log = logging.getLogger(__name__)


class EventRecorder:
    def __init__(self, kube: api.Kube) -> None:
        self._kube = kube
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="events")

    def announce(self, job: Json, event: Event, now: datetime) -> None:
        metadata = job["metadata"]
        log.info("%s/%s: %s: %s", metadata["namespace"], metadata["name"], event.reason, event.message)
        subject = {key: metadata[key] for key in ("name", "namespace", "uid")}
        stamp = now.strftime("%Y-%m-%dT%H:%M:%SZ")
        body = {
            "metadata": {"generateName": f"{metadata['name'][:50].rstrip('.-')}-", "namespace": metadata["namespace"]},
            "involvedObject": {"apiVersion": API_VERSION, "kind": KIND} | subject,
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:1024],
            "source": {"component": "trainmaster"},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        self._thread.submit(self._post, body)

    def _post(self, body: Json) -> None:
        try:
            self._kube.create(api.EVENTS, body)
        except (api.ApiError, *api.NETWORK_ERRORS) as error:
            log.warning("Event %s was not recorded: %s", body["reason"], error)
