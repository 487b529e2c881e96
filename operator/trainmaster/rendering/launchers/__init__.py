"""The kinds of child that can run an attempt's pods, each in a file of its own."""

import re

from trainmaster.api.base import Json
from trainmaster.rendering.launchers.base import Launcher
from trainmaster.rendering.launchers.indexed_job import IndexedJob
from trainmaster.rendering.launchers.jobset import JobSet
from trainmaster.rendering.launchers.pytorch_job import PyTorchJob

BUILT_IN: Launcher = IndexedJob()
# In a queue, `auto` takes the first that Kueue manages. From 0.19 on, it manages the last only if it is told to.
LAUNCHERS = {each.name: each for each in (BUILT_IN, JobSet(), PyTorchJob())}
# Outside a queue, `auto` takes the first of these that the cluster serves.
WITHOUT_A_QUEUE = (PyTorchJob.name, BUILT_IN.name)


def launcher_of(body: Json) -> Launcher | None:
    """None for an object that is no child, such as a Service."""
    return next((each for each in LAUNCHERS.values() if each.kind == body["kind"]), None)


def node_rank(metadata: Json) -> int:
    """Of a pod of any launcher."""
    index = next(filter(None, (each.pod_index(metadata) for each in LAUNCHERS.values())), "")
    # A pod template may set its labels and annotations to anything.
    return int(index) if re.fullmatch(r"[0-9]{1,6}", index) else 0
