"""The commands that work against a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from trainmaster.cli.arguments import DefaultImage, Values, fail, printable, read_sites, require_extra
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


@app.command()
def logs(
    name: Name,
    namespace: Namespace = None,
    node: Annotated[int, typer.Option(min=0, help="Whose log to print.")] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on through later attempts to the end.")] = False,
) -> None:
    """Print a job's log, attempt by attempt."""
    with _client(namespace) as client:
        for line in client.logs(name, node, follow):
            typer.echo(printable(line))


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
