"""The operator beside a minimal kopf operator, on the test cluster. The Job controller is paused, so no pod is made."""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import TRAINMASTER, print_table
from tests.cluster.harness import HOME, OPERATOR_NAMESPACE, Cluster
from trainmaster.api.base import Json

_REST_SECONDS = 20


def writes(cluster: Cluster) -> int:
    """All that the API server has seen, but for its own and the kubelets' signs of life."""
    pattern = (
        r'^apiserver_request_total\{.*resource="(?!leases|nodes)\w+".*verb="(?:POST|PUT|PATCH|DELETE|APPLY)".* (\d+)$'
    )
    return sum(map(int, re.findall(pattern, cluster.kubectl("get", "--raw", "/metrics"), re.MULTILINE)))


def measure(cluster: Cluster, name: str, burst: int) -> Json:
    team = cluster.namespace()
    team.claim("models", HOME)
    commands = {
        "Trainmaster": [TRAINMASTER, "operator"],
        "minimal kopf": [sys.executable, "-m", "kopf", "run", "--standalone", "-m", "benchmarks.minimal_operator"],
    }
    process = cluster.spawn(*commands[name], f"--namespace={team.name}", stderr=subprocess.DEVNULL)
    found = json.loads(cluster.run(sys.executable, "-m", "benchmarks.operator_load", team.name, burst).stdout)
    before = -1
    while before != (before := writes(cluster)):  # the last statuses and events
        time.sleep(3)
    time.sleep(_REST_SECONDS)
    at_rest = writes(cluster) - before
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024
    process.kill()
    return {
        "Operator": name,
        "Burst": f"{burst:,}",
        "Create to child, median": f"{1000 * found['latency']:.0f} ms",
        "Burst time": f"{found['seconds']:.1f} s",
        "Jobs/s": f"{burst / found['seconds']:.0f}",
        "Peak memory": f"{peak / 1e6:.0f} MB",
        f"Writes in {_REST_SECONDS} s at rest": at_rest,
    }


@contextlib.contextmanager
def cluster_without_pods() -> Iterator[Cluster]:
    cluster = Cluster()
    cluster.start()
    try:
        cluster.namespace(OPERATOR_NAMESPACE)
        cluster.helm_install(replicas=0)
        with cluster.paused("kube-controller-manager"):
            yield cluster
    finally:
        cluster.stop()


def main() -> None:
    with cluster_without_pods() as cluster:
        rows = [measure(cluster, name, burst) for burst in (100, 1000) for name in ("minimal kopf", "Trainmaster")]
    print_table(rows, "kopf")


if __name__ == "__main__":
    main()
