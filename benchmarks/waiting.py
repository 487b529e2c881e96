"""1,000 jobs that wait for a source, on the test cluster. The Job controller is paused, so no pod is made."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import TRAINMASTER, print_table
from benchmarks.scale import cluster_without_pods, writes
from tests.cluster.harness import HOME
from tests.support.jobs import manifest
from trainmaster import kube

_WAITING, _STARTED, _REST_SECONDS = 1000, 5, 15


def _until(is_true: Callable[[], object]) -> None:
    while not is_true():
        time.sleep(0.02)


def create(namespace: str) -> None:
    """The first few each have a source of their own, and the others share one."""
    client = kube.Kube(4)

    def apply(name: str, **changes: object) -> None:
        body = manifest(
            name, data={"train": [{"source": "hf://a/b"}]}, output={"location": f"pvc://models/{name}"}, **changes
        )
        client.create(kube.TRAINING_JOBS, body | {"metadata": {"name": name, "namespace": namespace}})

    for number in range(_STARTED + 1):
        apply(f"source-{number}", model={"source": "hf://a/b"})
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda n: apply(f"waits-{n}", model={"source": f"job://source-{min(n, _STARTED)}"}), range(_WAITING)
            )
        )
    while (
        sum(each["status"].get("reason") == "WaitingForJob" for each in client.find(kube.TRAINING_JOBS, namespace))
        < _WAITING
    ):
        time.sleep(3)


def succeed(namespace: str) -> None:
    """Writes the status that a finished pod would lead to, and times the child of the job that waited."""
    client, waits = kube.Kube(), []
    for number in range(_STARTED):
        source = client.get(kube.TRAINING_JOBS, namespace, f"source-{number}")
        now, status = source["metadata"]["creationTimestamp"], source["status"]
        status["attempts"][0] |= {"finishedAt": now, "reason": "Completed"}
        started, selector = time.perf_counter(), f"trainmaster.dev/job-name=waits-{number}"
        assert client.replace_status(
            kube.TRAINING_JOBS, source, status | {"phase": "Succeeded", "reason": "Completed", "finishedAt": now}
        )
        _until(lambda selector=selector: client.find(kube.JOBS, namespace, labelSelector=selector))
        waits.append(time.perf_counter() - started)
    print(json.dumps(waits))


def main() -> None:
    with cluster_without_pods() as cluster:
        (team := cluster.namespace()).claim("models", HOME)
        cluster.spawn(TRAINMASTER, "operator", f"--namespace={team.name}", stderr=subprocess.DEVNULL)
        cluster.run(sys.executable, "-m", "benchmarks.waiting", "create", team.name)
        before = -1
        while before != (before := writes(cluster)):  # the last events
            time.sleep(2)
        time.sleep(_REST_SECONDS)
        at_rest = writes(cluster) - before
        waits = json.loads(cluster.run(sys.executable, "-m", "benchmarks.waiting", "succeed", team.name).stdout)
    row = {"Waiting jobs": f"{_WAITING:,}", f"Writes in {_REST_SECONDS} s at rest": at_rest}
    print_table([row | {f"From a source's success to the child, slowest of {_STARTED}": f"{max(waits):.2f} s"}], "kopf")


if __name__ == "__main__":
    {"create": create, "succeed": succeed}[sys.argv[1]](sys.argv[2]) if sys.argv[1:] else main()
