"""Lets Kueue admit fewer pods than a Job asks for. Their template is fixed by then, so each is told how many."""

from trainmaster.api.base import Json
from trainmaster.api.report import NODES_FILE_VARIABLE
from trainmaster.api.status import Attempt
from trainmaster.rendering.kueue import PREFIX
from trainmaster.rendering.merge import merge
from trainmaster.rendering.names import CONTAINER, NODES_ANNOTATION

_VOLUME, _FOLDER = "admitted", "/var/run/trainmaster"


def fewest_in_a_row(attempt: Attempt) -> int:
    """Kueue may admit any number from this one up, so the job must be able to run on each."""
    fewest = attempt.nodes
    while fewest - 1 in (attempt.node_counts or ()):
        fewest -= 1
    return fewest


def partial_admission(fewest: int) -> dict[str, str]:
    return {f"{PREFIX}job-min-parallelism": str(fewest), f"{PREFIX}job-completions-equal-parallelism": "true"}


def with_nodes_file(template: Json) -> Json:
    """The file is empty until the operator has annotated the pod."""
    item = {"path": "nodes", "fieldRef": {"fieldPath": f"metadata.annotations['{NODES_ANNOTATION}']"}}
    trainer = {
        "name": CONTAINER,
        "env": [{"name": NODES_FILE_VARIABLE, "value": f"{_FOLDER}/nodes"}],
        "volumeMounts": [{"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True}],
    }
    pod = {"containers": [trainer], "volumes": [{"name": _VOLUME, "downwardAPI": {"items": [item]}}]}
    return merge(template, {"metadata": {"annotations": {NODES_ANNOTATION: ""}}, "spec": pod})
