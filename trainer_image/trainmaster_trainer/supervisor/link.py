"""Joins the supervisors of an attempt, so that they can end and restart all ranks together. Node 0 is the hub."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Literal

from trainmaster.api.base import Record
from trainmaster.api.report import Outcome
from trainmaster_trainer.runtime.channel import LaunchOptions
from trainmaster_trainer.supervisor.server import listen

_PING_SECONDS = 1
_MAX_LINE = 16_384


class PeerMessage(Record):
    """halt: end your ranks. ended: mine have. again, quit: the hub's answer. A closed connection is a quit too."""

    kind: Literal["ping", "halt", "ended", "again", "quit"]
    restarts: int = 0  # the launch that it is about
    outcome: Outcome | None = None
    options: LaunchOptions | None = None


class Link:
    def __init__(self, node: int, nodes: int, key: str, deliver: Callable[[PeerMessage], None]) -> None:
        """`key` keeps out the pods of other jobs and attempts, which may have been given an address of ours."""
        self.is_hub = node == 0
        self.peers = nodes - 1 if self.is_hub else 1
        self._key, self._deliver = f"{key}\n".encode(), deliver
        self._last_seen: dict[socket.socket, float] = {}
        self._lock = threading.Lock()

    def open(self, hub: str, own_address: str, port: int) -> None:
        if not self.peers:
            return
        if self.is_hub:
            _in_background(self._accept, listen(own_address, port))
        else:
            _in_background(self._connect, hub, port)
        _in_background(self._ping)

    @property
    def is_complete(self) -> bool:
        return len(self._last_seen) == self.peers

    @property
    def silence(self) -> float:
        """Seconds since the quietest peer was heard."""
        now = time.monotonic()
        return now - min(list(self._last_seen.values()), default=now)

    def send(self, message: PeerMessage) -> None:
        line = message.model_dump_json(exclude_none=True).encode() + b"\n"
        with self._lock:
            for connection in list(self._last_seen):
                with contextlib.suppress(OSError):  # its reader reports it; a full buffer must not block the others
                    connection.send(line, socket.MSG_DONTWAIT)

    def _ping(self) -> None:
        while True:
            self.send(PeerMessage(kind="ping"))
            time.sleep(_PING_SECONDS)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            _in_background(self._serve, listener.accept()[0])

    def _connect(self, host: str, port: int) -> None:
        while True:
            with contextlib.suppress(OSError):  # node 0 may not be there yet
                connection = socket.create_connection((host, port), timeout=5)
                connection.sendall(self._key)
                if self._serve(connection):
                    return
            time.sleep(0.5)

    def _serve(self, connection: socket.socket) -> bool:
        """Returns when the connection ends, and says whether it was a peer's."""
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            connection.settimeout(30)
            # A pod that comes when all are here belongs to the attempt's next admission, and must wait for its own hub.
            if lines.readline(_MAX_LINE) != self._key or self.is_complete:
                return False
            if self.is_hub:
                connection.sendall(self._key)
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                self._last_seen[connection] = time.monotonic()
                if (message := PeerMessage.model_validate_json(lines.readline(_MAX_LINE))).kind != "ping":
                    self._deliver(message)
        if was_peer := connection in self._last_seen:
            self._deliver(PeerMessage(kind="quit"))
        return was_peer


def _in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
