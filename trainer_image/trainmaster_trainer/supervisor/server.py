"""Serves the live report and its metrics."""

import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trainmaster.api.gauges import PROGRESS_GAUGES, SCORE_GAUGE, SCORE_LABELS, progress_values, score_values
from trainmaster.api.report import Report


class _Gauges(Collector):
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, value in progress_values(self._report):
            yield GaugeMetricFamily(f"trainmaster_trainer_{name}", PROGRESS_GAUGES[name], value=value)
        scores = GaugeMetricFamily("trainmaster_trainer_score", SCORE_GAUGE, labels=SCORE_LABELS)
        for labels, value in score_values(self._report):
            scores.add_metric(labels, value)
        yield scores


def listen(host: str, port: int) -> socket.socket:
    """An empty host means every address, of either family."""
    dual = not host and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=socket.AF_INET6 if dual else socket.AF_INET, dualstack_ipv6=dual)


def serve(host: str, port: int, current: Callable[[], Report]) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path == "/report":
                self._answer("application/json", current().model_dump_json(by_alias=True, exclude_none=True).encode())
            elif self.path == "/metrics":
                self._answer(CONTENT_TYPE_LATEST, generate_latest(_Gauges(current())))
            else:
                self.send_error(404)

        def _answer(self, content_type: str, body: bytes) -> None:
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Polls would drown the training log."""

    server = ThreadingHTTPServer((host, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listen(host, port)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
