"""Runs vLLM as order.json in this file's folder says, and writes ended.json if it ends.

It runs in vLLM's own image, so it needs only Python's standard library.
"""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


class Server:
    def __init__(self, order: dict[str, Any]) -> None:
        self.last_lines: collections.deque[str] = collections.deque(maxlen=200)
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@"', "-", *order["command"]],  # so that a missing program is an end like any other
            env=os.environ | order["variables"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.relay = threading.Thread(target=self._relay, daemon=True)
        self.relay.start()

    def _relay(self) -> None:
        for line in self.process.stdout or ():
            self.last_lines.append(line.strip())
            with contextlib.suppress(OSError):
                print(f"[vllm] {line}", end="", flush=True)

    def kill(self) -> None:
        """With its workers, which hold the GPUs."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.relay.join(2)


def main(parent: int | None) -> None:
    """`parent`: outside a pod, the process that it must not outlive."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server, order = None, dict[str, Any]()
    try:
        while parent in (None, os.getppid()):
            with contextlib.suppress(FileNotFoundError):
                if (wanted := json.loads((FOLDER / "order.json").read_text())) != order:
                    if server:
                        server.kill()
                    server, order = Server(wanted) if wanted else None, wanted
            if server and server.process.poll() is not None:
                server.kill()
                ended = {"id": order["id"], "status": server.process.returncode, "log": list(server.last_lines)}
                (FOLDER / "ended.partial").write_text(json.dumps(ended))
                (FOLDER / "ended.partial").replace(FOLDER / "ended.json")
                server = None
            time.sleep(0.2)
    finally:
        if server:
            server.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else None)
