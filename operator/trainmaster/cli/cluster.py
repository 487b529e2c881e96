"""The commands that work against a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from trainmaster.api.kept_logs import KeptLog
from trainmaster.api.locations import Location
from trainmaster.cli.arguments import (
    INVALID,
    DefaultImage,
    Values,
    Volumes,
    fail,
    printable,
    read_sites,
    read_volumes,
    require_extra,
)
from trainmaster.cli.tools import call_tool
from trainmaster.reconcile.policy import Policy
from trainmaster.rendering.pod import DEFAULT_IMAGE, TrainerImage

if TYPE_CHECKING:
    from trainmaster.client import Client

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="A TrainingJob.", show_default=False)]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="Default: the kubeconfig's.")]
Patterns = Annotated[str, typer.Option(metavar="A,B", help="What a job may name. A * stands for any text.")]


@contextmanager
def _explained() -> Iterator[None]:
    from kubernetes.config import ConfigException

    from trainmaster.kube import NETWORK_ERRORS, ApiError

    try:
        yield
    except ConfigException as error:
        fail(f"No cluster to work on: {error} Set KUBECONFIG.")
    except ApiError as error:
        fail(error.message)
    except NETWORK_ERRORS as error:
        fail(f"The cluster cannot be reached: {error}")


@contextmanager
def _client(namespace: str | None) -> Iterator["Client"]:
    require_extra("client", "kubernetes")
    from trainmaster.client import Client

    with _explained():
        yield Client(namespace)


@app.command()
def watch(name: Name, namespace: Namespace = None) -> None:
    """Show a job's progress, loss curve, attempts and events until it ends. Exits with 1 if it fails."""
    from trainmaster.cli.watching import Screen

    with _client(namespace) as client, Screen(name) as screen:
        for status in client.follow(name):
            screen.show(status, client.events(name))
    raise typer.Exit(0 if status.phase == "Succeeded" and not status.refused_edit else 1)


def _print_kept(location: str, folders: dict[str, str], node: int) -> None:
    if not (found := call_tool("logs", location, folders, node)):
        fail(f"{location}/logs has no log of node {node}. Name a job's output.location.")
    for log in found:
        origin, started = log.origin, log.origin.started_at
        title = f"{'Preparation for attempt' if origin.is_preparation else 'Attempt'} {origin.attempt}"
        typer.echo(f"--- {title}" + (f", at {started:%Y-%m-%d %H:%M:%S} UTC" if started else ""))
        typer.echo(printable(log.text.removesuffix("\n")))


@app.command()
def logs(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A TrainingJob, or an output's location, with a / in it.")
    ],
    namespace: Namespace = None,
    node: Annotated[int, typer.Option(min=0, help="Whose log to print.")] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on through later attempts to the end.")] = False,
    volumes: Volumes = None,
) -> None:
    """Print a job's log, attempt by attempt. That of pods which are gone is read from the output, by a small pod."""
    folders = read_volumes(volumes, [])
    if "/" in name or name == ".":
        if follow:
            fail("--follow needs the name of a TrainingJob.", INVALID)
        return _print_kept(name.rstrip("/") or "/", folders, node)

    def read_here(output: str, uid: str) -> list[KeptLog] | None:
        place = Location.parse(output)
        return (
            call_tool("logs", output, folders, node, uid) if place.scheme == "pvc" and place.root in folders else None
        )

    with _client(namespace) as client:
        for line in client.logs(name, node, follow, read_here):
            typer.echo(printable(line))
    return None


@app.command()
def operator(
    trainer_image: DefaultImage = DEFAULT_IMAGE,
    trainer_pull_secret: Annotated[list[str] | None, typer.Option(help="Named in every pod; repeatable.")] = None,
    namespace: Annotated[list[str] | None, typer.Option(help="Watch only this one; repeatable. Default: all.")] = None,
    allow_images: Patterns = "*",
    allow_service_accounts: Patterns = "*",
    allow_volume_kinds: Patterns = "*",
    allow_functions: Patterns = "*",
    lease: Annotated[
        str | None, typer.Option(metavar="NAMESPACE/NAME", help="In a pod of that namespace: act only with this Lease.")
    ] = None,
    poll_seconds: Annotated[float, typer.Option(min=0.1, help="Time between readings of each trainer's progress.")] = 5,
    metrics_port: Annotated[int, typer.Option(help="Serves /metrics.")] = 9090,
    health_port: Annotated[int, typer.Option(help="Serves /healthz.")] = 8080,
    address: Annotated[str, typer.Option(help="Where both ports listen. Empty: everywhere.")] = "127.0.0.1",
    values: Values = None,
) -> None:
    """Run the operator, in a pod or against the current kubeconfig."""
    require_extra("operator", "kopf", "kubernetes")
    from trainmaster.controller.main import run_operator
    from trainmaster.controller.service import Settings

    lists = (allow_images, allow_service_accounts, allow_volume_kinds, allow_functions)
    policy = Policy(*(tuple(text.replace(",", " ").split()) for text in lists))
    image = TrainerImage(trainer_image, tuple(trainer_pull_secret or ()))
    namespaces, sites = tuple(namespace or ()), read_sites(values)
    with _explained():
        run_operator(
            Settings(image, policy, lease, namespaces, poll_seconds, metrics_port, health_port, address, sites)
        )
