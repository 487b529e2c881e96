"""All that is kopf: it watches, and the controller does the rest."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, cast

import kopf
import prometheus_client
from aiohttp import web

from trainmaster import kube
from trainmaster.api.base import Json
from trainmaster.controller.children import CHILD_RESOURCES
from trainmaster.controller.lease import Lease
from trainmaster.controller.metrics import ACTIVE, JobCollector
from trainmaster.controller.service import WORKERS, Controller, Settings
from trainmaster.controller.watch_health import WatchHealth
from trainmaster.rendering.names import UID_LABEL

_WATCHED = {kube.TRAINING_JOBS: "", **dict.fromkeys(CHILD_RESOURCES.values(), UID_LABEL), kube.PODS: UID_LABEL}


def run_operator(settings: Settings) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for chatty in ("kopf.objects", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    sys.setswitchinterval(0.001)  # a reconcile would wait 5 ms for the watches after each of its requests
    asyncio.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    client = kube.Kube(2 * WORKERS)
    lease = Lease(client, settings.lease) if settings.lease else None
    controller = Controller(settings, client, lease.is_held if lease else lambda: True)
    watch_health = WatchHealth(client, _WATCHED, settings.namespaces)
    prometheus_client.REGISTRY.register(JobCollector(controller.jobs, settings.sites))
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    prometheus_client.start_http_server(settings.metrics_port, settings.address or everywhere)

    async def health(_: web.BaseRequest) -> web.Response:
        return web.Response(status=500 if watch_health.problem else 200, text=watch_health.problem or "ok")

    # On the event loop, so that the probe fails too if that is stuck.
    await asyncio.get_running_loop().create_server(web.Server(health), settings.address, settings.health_port)
    if lease:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # as a container's first process, it would ignore it
        await lease.acquire()
    ACTIVE.set(1)

    stop = asyncio.Event()
    duties = [
        asyncio.create_task(duty) for duty in (controller.run(), watch_health.run(), *([lease.keep()] if lease else []))
    ]
    for duty in duties:
        duty.add_done_callback(lambda _: stop.set())
    try:
        await _watch(settings, controller, watch_health, stop)
    finally:
        controller.finish()
        if lease:
            lease.release()
    for duty in duties:
        if duty.done() and not duty.cancelled():
            duty.result()


async def _watch(settings: Settings, controller: Controller, watch_health: WatchHealth, stop: asyncio.Event) -> None:
    registry, options = kopf.OperatorRegistry(), kopf.OperatorSettings()
    options.posting.enabled = False
    options.watching.server_timeout = 300  # with the next, ends a watch whose connection died silently
    options.watching.client_timeout = 330
    options.watching.connect_timeout = 20
    options.queueing.idle_timeout = 0.5  # kopf keeps a task, with the last event, for each object that long
    kopf.on.login(registry=registry)(kopf.login_via_client)

    def watch(resource: kube.Resource, notify: Callable[[Json, bool], None]) -> None:
        # Event handlers are the only kind for which kopf adds neither finalizers nor annotations.
        @kopf.on.event(resource.api_version, resource.plural, id=resource.plural, registry=registry)
        async def changed(event: Any, **_: Any) -> None:
            notify(event["object"] | {"kind": resource.kind}, event["type"] == "DELETED")
            watch_health.note(resource, event["object"])

        if _WATCHED[resource]:
            options.watching.label_selectors[resource.api_version, resource.plural] = _WATCHED[resource]

    watch(kube.TRAINING_JOBS, controller.job_changed)
    for resource in CHILD_RESOURCES.values():
        watch(resource, controller.child_changed)
    watch(kube.PODS, controller.pod_changed)
    await kopf.operator(
        registry=registry,
        settings=options,
        standalone=True,
        identity=cast(Any, "trainmaster"),  # the default looks up a user that a container may not have
        clusterwide=not settings.namespaces,
        namespaces=settings.namespaces,
        stop_flag=stop,
    )
