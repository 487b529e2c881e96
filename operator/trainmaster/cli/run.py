"""`trainmaster run`."""

import atexit
import os
import signal
import sys
import threading
from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

import typer

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.site import ClusterDefaults
from trainmaster.api.status import Status
from trainmaster.cli.arguments import (
    INVALID,
    File,
    JobName,
    Settings,
    Values,
    Volumes,
    as_expected,
    fail,
    fail_with,
    read_job,
    read_jobs,
    read_sites,
    read_volumes,
    require_extra,
)
from trainmaster.cli.plan_text import describe_plan, describe_run, describe_time
from trainmaster.logstream import LogStream
from trainmaster.planning.cost import cost_at
from trainmaster.reconcile.admission import admit_job
from trainmaster.reconcile.attempts import spec_on_devices
from trainmaster.reconcile.model import Cluster, Decision, OtherJob
from trainmaster.rendering.namespace import Namespace

app = typer.Typer()


class Executor(StrEnum):
    local = "local"
    slurm = "slurm"


@app.command()
def run(
    file: File,
    settings: Settings = None,
    volumes: Volumes = None,
    executor: Annotated[Executor, typer.Option(help="slurm submits the job through NeMo Run.")] = Executor.local,
    account: Annotated[str | None, typer.Option(help="Slurm: the account to charge.")] = None,
    partition: Annotated[str | None, typer.Option(help="Slurm: the partition.")] = None,
    time: Annotated[str | None, typer.Option(help="Slurm: the time limit, as in 4:00:00.")] = None,
    container_image: Annotated[str | None, typer.Option(help="Slurm: the trainer image. Default: spec.image.")] = None,
    mounts: Annotated[
        list[str] | None, typer.Option("--mount", metavar="DIR:DIR", help="Slurm: a mount of the container.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Slurm: return once the job is submitted.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Slurm: print the batch script only.")] = False,
    name: JobName = None,
) -> None:
    """Train on this machine, or on Slurm. Ctrl-C saves and stops a local run; the same command resumes.

    The jobs of a file run one after another, each after those that it names.
    """
    if executor is Executor.local:
        if any((account, partition, time, container_image, mounts, detach, dry_run)):
            fail("These options are for Slurm. Add --executor slurm.", INVALID)
        _run_pipeline(read_jobs(file, settings, name), volumes)
        return
    job = read_job(file, settings, name)
    folders = read_volumes(volumes, job.spec.claims())
    if not (account and time):
        fail("--executor slurm needs --account and --time.", INVALID)
    require_extra("nemo", "nemo_run")
    from trainmaster import nemo

    if not dry_run:
        _prepare_for_slurm(job, folders, in_container=bool(container_image or job.spec.image))
    try:
        slurm = nemo.slurm_executor(job, folders, account, time, partition, container_image, mounts or ())
        went_well = nemo.submit(job, folders, slurm, detach, dry_run)
    except Failure as failure:
        fail_with(failure)
    raise typer.Exit(0 if went_well else 1)


@app.command()
def prepare(
    file: File, settings: Settings = None, volumes: Volumes = None, values: Values = None, name: JobName = None
) -> None:
    """Do all that needs no GPU: check credentials, output and fit, and tokenize every row for the run to find."""
    job = read_job(file, settings, name)
    _prepare_here(job, read_volumes(volumes, job.spec.claims()), read_sites(values).of(job.metadata.namespace))


def _prepare_here(job: TrainingJob, folders: dict[str, str], site: ClusterDefaults) -> None:
    try:
        placed = job.model_copy(update={"spec": spec_on_devices(job.spec, Namespace(site))})
    except Failure as failure:
        fail_with(failure)
    status = _unless_failed(_run_here(placed, folders, only_prepare=True))
    typer.echo(f"Prepared: {status.message}")
    if plan := status.plan:
        totals = (describe_run(plan), describe_time(plan, cost_at(site, job.spec.resources.gpu, plan)))
        typer.echo(describe_plan(plan) + (f"\nRun: {'; '.join(filter(None, totals))}" if any(totals) else ""))


def _prepare_for_slurm(job: TrainingJob, folders: dict[str, str], in_container: bool) -> None:
    mode = job.spec.run_policy.prepare
    if mode == "never" or (mode == "auto" and not job.spec.resources.gpu):
        return
    if mode == "auto" and (in_container or not find_spec("transformers")):
        why = "the container may see other files" if in_container else "the trainer is not installed here"
        typer.echo(f"The job is not prepared on this node, since {why}.", err=True)
        return
    _prepare_here(job, folders, ClusterDefaults())


def _run_pipeline(jobs: list[TrainingJob], volumes: list[str] | None) -> None:
    """As in a cluster, a job that fails holds up only those that name it."""
    expected = [as_expected(job, jobs, by_shape=True) for job in jobs]
    folders = read_volumes(volumes, list(dict.fromkeys(claim for job in expected for claim in job.spec.claims())))
    if len(jobs) == 1:
        return train_here(jobs[0], folders)
    for job in expected:
        try:
            admit_job(job, Cluster(ephemeral_pods=False), Status())
        except Failure as failure:
            fail_with(Failure(failure.reason, f"In job {job.metadata.name}: {failure.message}"))
    ended: dict[str, OtherJob] = {}
    for job in jobs:
        typer.echo(f"--- Job {job.metadata.name}")
        status = _run_here(job, folders, others=ended)
        typer.echo(_ending(status), err=status.phase == "Failed")
        ended[job.metadata.name] = OtherJob(job, status, job.metadata.generation)
    if failed := [name for name, each in ended.items() if each.phase == "Failed"]:
        fail(f"Of {len(jobs)} jobs, these failed: {', '.join(failed)}")
    return None


def train_here(job: TrainingJob, folders: dict[str, str]) -> None:
    typer.echo(_ending(_unless_failed(_run_here(job, folders))))


def _ending(status: Status) -> str:
    word = f"Failed ({status.reason})" if status.phase == "Failed" else "Succeeded"
    return f"{word}: {status.message}" + (f" The report is {status.report_page}" if status.report_page else "")


def _unless_failed(status: Status) -> Status:
    if status.phase == "Failed":
        fail_with(Failure(Reason(status.reason), _ending(status)))
    return status


def _run_here(
    job: TrainingJob, folders: dict[str, str], only_prepare: bool = False, others: dict[str, OtherJob] | None = None
) -> Status:
    """Exits if it is stopped."""
    from trainmaster.cli.display import ProgressDisplay
    from trainmaster.local.runner import run_locally

    require_extra("trainer", "torch", "transformers")
    for name in ("stdout", "stderr"):
        if (own := getattr(sys, name)) and own is getattr(sys, f"__{name}__"):
            setattr(sys, name, stream := LogStream(own.fileno(), own.encoding))
            atexit.register(stream.drain)
    interrupted = threading.Event()

    def interrupt(number: int, _: object) -> None:
        if interrupted.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted.set()

    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}

    with ProgressDisplay() as display:

        def show(decision: Decision) -> None:
            display.show(decision.status)
            for event in decision.events:
                if decision.status.phase == "Restarting":
                    display.log(f"{event.reason}: {event.message}")
                elif event.reason == Reason.SUSPENDED:
                    display.log("Saving and stopping. Press Ctrl-C again to stop without saving.")

        status = run_locally(job, folders, show, display.log, interrupted, only_prepare, others)
    if status.phase == "Suspended" or (interrupted.is_set() and others is not None):
        fail("Stopped. Run the same command to resume." if interrupted.is_set() else status.message)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status


@app.command(hidden=True)
def task(payload: str) -> None:
    """What a NeMo Run task runs: one node under Slurm, and elsewhere all of them."""
    from trainmaster.local import slurm
    from trainmaster.local.payload import decode

    try:
        job, folders, submitted_in = decode(payload)
    except Failure as failure:
        fail_with(failure)
    if submitted_in.is_dir():  # a container may not have it
        os.chdir(submitted_in)
    if slurm.is_a_step():
        slurm.become_node(job, folders)
    train_here(job, folders)
