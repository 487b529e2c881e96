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
from trainmaster.api.status import Status
from trainmaster.cli.arguments import (
    INVALID,
    File,
    Settings,
    Volumes,
    fail,
    fail_with,
    read_job,
    read_volumes,
    require_extra,
)
from trainmaster.cli.plan import describe_plan
from trainmaster.logstream import LogStream
from trainmaster.reconcile.model import Decision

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
) -> None:
    """Train on this machine, or on Slurm. Ctrl-C saves and stops a local run; the same command resumes."""
    job = read_job(file, settings)
    folders = read_volumes(volumes, job.spec.claims())
    if executor is Executor.local:
        if any((account, partition, time, container_image, mounts, detach, dry_run)):
            fail("These options are for Slurm. Add --executor slurm.", INVALID)
        train_here(job, folders)
        return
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
def prepare(file: File, settings: Settings = None, volumes: Volumes = None) -> None:
    """Do all that needs no GPU: check credentials, output and fit, and tokenize every row for the run to find."""
    job = read_job(file, settings)
    _prepare_here(job, read_volumes(volumes, job.spec.claims()))


def _prepare_here(job: TrainingJob, folders: dict[str, str]) -> None:
    status = _run_here(job, folders, only_prepare=True)
    typer.echo(f"Prepared: {status.message}" + (f"\n{describe_plan(status.plan)}" if status.plan else ""))


def _prepare_for_slurm(job: TrainingJob, folders: dict[str, str], in_container: bool) -> None:
    mode = job.spec.run_policy.prepare
    if mode == "never" or (mode == "auto" and not job.spec.resources.gpu):
        return
    if mode == "auto" and (in_container or not find_spec("transformers")):
        why = "the container may see other files" if in_container else "the trainer is not installed here"
        typer.echo(f"The job is not prepared on this node, since {why}.", err=True)
        return
    _prepare_here(job, folders)


def train_here(job: TrainingJob, folders: dict[str, str]) -> None:
    status = _run_here(job, folders)
    typer.echo(f"Succeeded: {status.message}{_page_of(status)}")


def _page_of(status: Status) -> str:
    return f" The report is {status.report_page}" if status.report_page else ""


def _run_here(job: TrainingJob, folders: dict[str, str], only_prepare: bool = False) -> Status:
    """Returns only if it went well."""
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

        status = run_locally(job, folders, show, display.log, interrupted, only_prepare)
    if status.phase == "Suspended":
        fail("Stopped. Run the same command to resume." if interrupted.is_set() else status.message)
    if status.phase == "Failed":
        fail_with(Failure(Reason(status.reason), f"Failed ({status.reason}): {status.message}{_page_of(status)}"))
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
