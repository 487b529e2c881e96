"""TrainingJobs as tasks of NeMo Run."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nemo_run as run

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.units import amount, seconds
from trainmaster.local.payload import encode
from trainmaster.local.slurm import HEAD_VARIABLE
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner
from trainmaster.rendering.names import child_name

__all__ = ["slurm_executor", "submit", "task"]


def task(job: TrainingJob, volumes: dict[str, str] | None = None, python: str = sys.executable) -> Any:
    """A `run.Script`. `volumes` gives the folder for each claim, and `python` is the interpreter where it runs.

    Raises a Failure for a job that cannot work or cannot fit.
    """
    admit(Planner.of(job.spec))
    folders = {claim: str(Path(folder).absolute()) for claim, folder in (volumes or {}).items()}
    if missing := [claim for claim in job.spec.claims() if claim not in folders]:
        raise Failure(Reason.INVALID_SPEC, f"The job names claim {missing[0]}. Give its folder in `volumes`.")
    payload = encode(job, folders, Path.cwd())
    return run.Script(path="trainmaster", m=True, entrypoint=python, args=["task", payload])


def slurm_executor(
    job: TrainingJob,
    volumes: dict[str, str],
    account: str,
    time: str,
    partition: str | None = None,
    container_image: str | None = None,
    mounts: Sequence[str] = (),
) -> Any:
    """A `run.SlurmExecutor` with the job's resources, for use on a login node."""
    for option, value in {"account": account, "time": time, "partition": partition}.items():
        if value and not re.fullmatch(r"[\w.,:@+-]+", value):  # they go into a script as they are
            raise Failure(Reason.INVALID_SPEC, f"--{option}: {value!r} is no value that Slurm takes.")
    resources, image = job.spec.resources, container_image or job.spec.image
    if mounts and not image:
        raise Failure(Reason.INVALID_SPEC, "--mount: there is no container to mount into. Add --container-image.")
    if image and (folder := next((each for each in volumes.values() if set(each) & set(",:")), None)):
        raise Failure(Reason.INVALID_SPEC, f"--volume: a container cannot mount {folder}, for its , or :. Rename it.")
    return run.SlurmExecutor(
        account=account,
        partition=partition,
        time=time,
        job_name_prefix="trainmaster.",
        nodes=resources.nodes,
        ntasks_per_node=1,  # the supervisor, which starts a rank for each GPU
        gpus_per_node=resources.gpu.per_node if resources.gpu else None,
        cpus_per_task=(cores := math.ceil(amount(resources.cpu or resources.ranks_per_node))),
        srun_args=[f"--cpus-per-task={cores}"],  # which srun does not take from the allocation
        mem=f"{math.ceil(amount(resources.memory) / 2**20)}M" if resources.memory else None,
        # The ranks save and stop before the time limit ends them.
        signal=f"TERM@{min(seconds(job.spec.run_policy.grace_period), 65535)}",
        # NeMo Run puts these on srun's line as they are.
        container_image=image and shlex.quote(image),
        container_mounts=[shlex.quote(mount) for mount in (*(f"{each}:{each}" for each in volumes.values()), *mounts)],
        env_vars={HEAD_VARIABLE: "$head_node"},
        packager=run.Packager(),
    )


def submit(job: TrainingJob, volumes: dict[str, str], executor: Any, detach: bool, dry_run: bool) -> bool:
    """False if it was waited for and did not succeed."""
    script = task(job, volumes, "python3" if executor.container_image else sys.executable)
    name = child_name(job.metadata, 1).rsplit("-", 2)[0]
    with run.Experiment(name, skip_status_at_exit=True) as experiment:
        experiment.add(script, executor=executor, name=name, tail_logs=not (detach or dry_run))
        if dry_run:
            experiment.dryrun(log=False, delete_exp_dir=False)
            print(Path(experiment.jobs[0].executor.experiment_dir, f"{name}_sbatch.sh").read_text())
        else:
            experiment.run(detach=detach)
    return detach or dry_run or str(experiment.status(return_dict=True)[name]["status"]) == "SUCCEEDED"
