"""What a fault costs, on the test cluster."""

import re
import statistics
import tempfile
import time
from pathlib import Path

import typer

from benchmarks.common import print_table
from tests.cluster.harness import HOST_IMAGE, HOST_MOUNTS, HOST_VOLUME, OPERATOR_NAMESPACE, Cluster, Namespace
from tests.cluster.jobs import endless_job, tiny_job
from tests.support.models import build_data_folder
from tests.support.paths import ROOT
from tests.support.waiting import wait_for


def seconds_to_next_step(since: float, steps: Path) -> float:
    """The file grows by a line a step, and at a resume it may first shrink."""
    time.sleep(0.25)  # for a step that was finishing
    size = steps.stat().st_size
    while (now := steps.stat().st_size) <= size:
        size = now
        time.sleep(0.02)
    return time.monotonic() - since


def torchrun_restarts(cluster: Cluster, team: Namespace, steps: Path) -> list[float]:
    """With --max-restarts, so that it too starts its ranks again within their pods."""
    claims = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in ("data", "models")]
    command = (
        "exec torchrun --nnodes=2 --max-restarts=20 --rdzv-backend=c10d --rdzv-endpoint=plain-0.plain:29400 "
        "--rdzv-conf=is_host=$((JOB_COMPLETION_INDEX == 0)) --local-addr=plain-$JOB_COMPLETION_INDEX.plain "
        f"{ROOT}/benchmarks/torchrun_worker.py /data/llama /models/{steps.name}"
    )
    # Restarted ranks would otherwise find the addresses of the dead ones in the agent's store.
    variables = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    container = {
        "name": "main",
        "image": HOST_IMAGE,
        "command": ["sh", "-c", command],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "volumeMounts": [*HOST_MOUNTS, *({"name": each["name"], "mountPath": f"/{each['name']}"} for each in claims)],
    }
    pod = {"subdomain": "plain", "restartPolicy": "Never", "containers": [container], "volumes": [HOST_VOLUME, *claims]}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": "plain"}}
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": {"spec": pod}}
    team.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "plain"}, "spec": service})
    team.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "plain"}, "spec": job})
    wait_for(steps.exists, describe=lambda: team.kubectl("logs", "job/plain", check=False))
    times = []
    for _ in range(3):
        cluster.processes("torchrun_worker.py", "-u")[0].kill()
        times.append(seconds_to_next_step(time.monotonic(), steps))
    team.kubectl("delete", "jobs", "--all", "--cascade=foreground")
    return times


def pause(team: Namespace, background: bool) -> float:
    name = f"save-{str(background).lower()}"
    job = tiny_job(
        name,
        task="pretrain",
        model={"source": None, "preset": "gpt-124m", "config": {"n_layer": 4}},
        data={"mock": True, "train": None},
        training={"maxSteps": 17, "globalBatchSize": 1, "sequenceLength": 64},
        checkpoints={"everySteps": 4, "background": background},
        output={"location": f"pvc://models/{name}"},
    )
    team.apply(job)
    team.finish(name, seconds=400)
    log = team.kubectl("logs", "-l", f"trainmaster.dev/job-name={name}", "--tail=-1")
    # The last two have no steps to hide behind.
    return statistics.median(map(float, re.findall(r"paused training for ([\d.]+) s", log)[:3]))


def in_place_restarts(
    cluster: Cluster, team: Namespace, steps: Path, faults: int, apart: int
) -> tuple[list[float], dict]:
    """Steps of a second, mostly spent waiting, as a host waits for its GPUs."""
    settings = {"checkpoints": {"everySteps": None, "interval": "30s"}, "runPolicy": {"restartsInPlace": 3}}
    team.apply(endless_job(resources={"nodes": 2}, step_seconds=1, **settings))
    team.reach_step("demo", 1)
    began, times = time.monotonic(), []
    for number in range(faults):
        time.sleep(began + (number + 1) * apart - time.monotonic())
        cluster.rank(number % 2, 1).kill()
        times.append(seconds_to_next_step(time.monotonic(), steps))
    return times, team.status("demo")


def main(faults: int = 3, seconds_apart: int = 200, saves: bool = True) -> None:
    cluster = Cluster()
    cluster.start()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as models:
        try:
            cluster.namespace(OPERATOR_NAMESPACE)
            cluster.helm_install()
            team = cluster.namespace(restricted=False)
            Path(models).chmod(0o777)
            team.claim("data", build_data_folder(Path(data)))
            team.claim("models", models)
            plain = torchrun_restarts(cluster, team, Path(models, "steps"))
            pauses = [pause(team, background) for background in (False, True) if saves]
            typer.echo(f"torchrun: {plain}; pauses: {pauses}", err=True)
            ours, status = in_place_restarts(cluster, team, Path(models, "demo/metrics.jsonl"), faults, seconds_apart)
        finally:
            cluster.stop()
    figures = {
        "A rank's death to the next step: torchrun --max-restarts": f"{statistics.median(plain):.1f} s",
        "The same: Trainmaster, with its step of 1 s": f"{statistics.median(ours):.1f} s",
        f"Goodput with {faults} faults {seconds_apart} s apart, start-up included": f"{status['goodput']:.1%}",
        "Steps lost, with a checkpoint every 30 s": f"{status['lostSteps']} of {status['progress']['step']}",
    }
    names = ("Pause for a synchronous save of 0.8 GB", "Pause for the same save in the background")
    figures |= {name: f"{seconds:.2f} s" for name, seconds in zip(names, pauses, strict=False)}
    print_table([{"": name, "Measured": value} for name, value in figures.items()], "torch")


if __name__ == "__main__":
    typer.run(main)
