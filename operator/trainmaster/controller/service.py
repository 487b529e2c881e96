"""Joins the cache, the work queue and the polling of trainers."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import aiohttp

from trainmaster.api.base import Json
from trainmaster.api.site import Sites
from trainmaster.controller.cache import Entry
from trainmaster.controller.graph import JobGraph
from trainmaster.controller.metrics import QUEUE_DEPTH, RECONCILE_ERRORS, RECONCILE_SECONDS
from trainmaster.controller.observe import read_child, read_pod
from trainmaster.controller.polling import fetch_report, polling_session
from trainmaster.controller.queue import WorkQueue
from trainmaster.controller.sync import Syncer
from trainmaster.kube import Kube
from trainmaster.reconcile.model import Pod
from trainmaster.reconcile.policy import Policy
from trainmaster.rendering.names import UID_LABEL
from trainmaster.rendering.pod import TrainerImage

WORKERS = 8
_RESYNC_SECONDS = 300


@dataclass(frozen=True)
class Settings:
    trainer_image: TrainerImage
    policy: Policy
    lease: str | None  # NAMESPACE/NAME
    namespaces: tuple[str, ...]  # empty for all
    poll_seconds: float
    metrics_port: int
    health_port: int
    address: str  # empty for all, of both families
    sites: Sites = field(default_factory=Sites)


class Controller:
    def __init__(self, settings: Settings, kube: Kube, may_act: Callable[[], bool]) -> None:
        self._settings, self._may_act = settings, may_act
        self._graph = JobGraph(kube)
        self._syncer = Syncer(kube, self._graph, settings.trainer_image, settings.policy, settings.sites)
        self._threads = ThreadPoolExecutor(WORKERS, thread_name_prefix="sync")
        self._entries: defaultdict[str, Entry] = defaultdict(Entry)
        self._unconfirmed: set[str] = set()
        self._queue = WorkQueue(self._pass)
        QUEUE_DEPTH.set_function(self._queue.depth)

    def jobs(self) -> list[Json]:
        return [entry.job for entry in list(self._entries.values()) if entry.job]

    def job_changed(self, body: Json, deleted: bool) -> None:
        uid = body["metadata"]["uid"]
        if deleted:
            self._forget(body)
        else:
            self._remember(self._entries[uid], body)

    def _remember(self, entry: Entry, body: Json) -> None:
        if entry.remember_job(body) and entry.job:
            for uid in (body["metadata"]["uid"], *self._graph.note(entry.job)):
                self._queue.add(uid)

    def _forget(self, body: Json) -> None:
        self._entries.pop(body["metadata"]["uid"], None)
        for uid in self._graph.note(body, deleted=True):
            self._queue.add(uid)

    def child_changed(self, body: Json, deleted: bool) -> None:
        uid, child = body["metadata"]["labels"][UID_LABEL], read_child(body)
        self._entries[uid].children[child.uid] = child
        if deleted:
            del self._entries[uid].children[child.uid]
        self._queue.add(uid)

    def pod_changed(self, body: Json, deleted: bool) -> None:
        uid, pod = body["metadata"]["labels"][UID_LABEL], read_pod(body, gone=deleted)
        self._entries[uid].pods[pod.uid] = pod
        if pod.node_rank == 0 and not pod.started:  # a queue has admitted the attempt again
            self._entries[uid].reports.pop(pod.attempt, None)
        self._queue.add(uid)

    async def run(self) -> None:
        await asyncio.gather(self._poll(), self._resync(), *(self._queue.work() for _ in range(WORKERS)))

    def finish(self) -> None:
        """Waits for the reconciles under way, and starts no other."""
        self._may_act = lambda: False
        self._threads.shutdown(cancel_futures=True)

    async def _pass(self, uid: str) -> None:
        while not self._may_act():
            await asyncio.sleep(0.5)
        entry = self._entries.get(uid)
        if entry is None:
            return
        if entry.job is None:
            # Either the job's own event is still to come, or these are the remains of a deleted job.
            if not entry.children and all(pod.gone for pod in entry.pods.values()):
                del self._entries[uid]
            return
        with RECONCILE_SECONDS.time(), RECONCILE_ERRORS.count_exceptions():
            result = await asyncio.get_running_loop().run_in_executor(
                self._threads, self._syncer.sync, entry.job, entry.copy(), uid in self._unconfirmed
            )
        self._unconfirmed.discard(uid)
        if result.job is None or uid not in self._entries:
            self._forget(entry.job)
            return
        self._remember(entry, result.job)  # one more reconcile follows each write, since a reconcile takes one step
        if result.created:
            entry.children.setdefault(result.created.uid, result.created)
        entry.refusals |= result.refusals
        for stale in result.stale:
            entry.children.pop(stale, None)
            if stale in entry.pods:
                entry.pods[stale] = replace(entry.pods[stale], gone=True)
        if result.last_attempt:
            entry.forget_all_but(result.last_attempt)
        if result.wake_at:
            self._queue.add_after(uid, (result.wake_at - datetime.now(UTC)).total_seconds())

    async def _resync(self) -> None:
        """A watch that is re-established says nothing of what was deleted in the meantime."""
        while True:
            await asyncio.sleep(_RESYNC_SECONDS)
            self._unconfirmed = set(self._entries)
            for uid in self._unconfirmed:
                self._queue.add(uid)

    async def _poll(self) -> None:
        """Each pod has a poll of its own, so a slow one misses only its own turns."""
        polls: dict[str, asyncio.Task[None]] = {}
        async with polling_session() as session:
            while True:
                polls = {pod: poll for pod, poll in polls.items() if not poll.done()}
                for uid, entry in self._entries.items():
                    for pod in entry.pods.values():
                        if pod.node_rank == 0 and pod.started and not (pod.exit or pod.gone or pod.uid in polls):
                            polls[pod.uid] = asyncio.create_task(self._poll_pod(session, uid, entry, pod))
                await asyncio.sleep(self._settings.poll_seconds)

    async def _poll_pod(self, session: aiohttp.ClientSession, uid: str, entry: Entry, pod: Pod) -> None:
        report = await fetch_report(session, pod.address) if pod.address else None
        if report is None:  # what a trainer said once is no proof of what it does now
            entry.reports.pop(pod.attempt, None)
        elif report != entry.reports.get(pod.attempt):
            entry.reports[pod.attempt] = report
            self._queue.add(uid)
