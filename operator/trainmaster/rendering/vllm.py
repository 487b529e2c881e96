"""vLLM as a second container of each training pod.

So it is admitted, preempted and ended with the trainer under any launcher and queue, and needs no port.
"""

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import ROLLOUTS_VARIABLE
from trainmaster.api.spec import Spec
from trainmaster.api.units import amount
from trainmaster.planning.needs import GPU_PROCESS_BYTES
from trainmaster.rendering import requests
from trainmaster.rendering.containers import as_env
from trainmaster.rendering.merge import merge
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.volumes import SCRATCH

VLLM_CONTAINER = "vllm"
_FOLDER = f"{SCRATCH}/rollouts"
# The trainer puts there the program that starts vLLM, and starts it again when it is told to.
_SCRIPT = f"trap exit TERM; until [ -e {_FOLDER}/keeper.py ]; do sleep 1; done; exec python3 {_FOLDER}/keeper.py"


def without_vllm(pod: Json) -> Json | None:
    """Takes out what podTemplate says of that container, and returns it."""
    stated = next((each for each in pod.get("initContainers", ()) if each["name"] == VLLM_CONTAINER), None)
    if stated:
        pod["initContainers"] = [each for each in pod["initContainers"] if each is not stated]
    return stated


def add_vllm(pod: Json, stated: Json | None, spec: Spec, gpu_resource: str | None, namespace: Namespace) -> None:
    assert spec.grpo
    trainer, gpus = pod["containers"][0], spec.resources.aside_per_node
    if gpus and not gpu_resource:
        raise Failure(
            Reason.INVALID_SPEC,
            "spec.grpo.rollouts.engine: the GPUs of a ResourceClaim cannot be divided between training and vLLM. "
            "Ask for them in resources.gpu, or use builtin.",
        )
    trainer["env"].append({"name": ROLLOUTS_VARIABLE, "value": _FOLDER})
    variables = {"HOME": f"{SCRATCH}/vllm", "TMPDIR": SCRATCH, "USER": "trainer"}
    variables |= {} if gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}
    own = {gpu_resource: gpus} if gpus else {}
    container = {
        "name": VLLM_CONTAINER,
        "image": spec.grpo.rollouts.image or namespace.site.vllm_image,
        "restartPolicy": "Always",  # which makes it a sidecar: it runs beside the trainer, and ends after it
        "command": ["sh", "-c", _SCRIPT],
        "env": as_env(variables),
        "resources": {"requests": dict(own), "limits": dict(own)},
        "volumeMounts": [
            each if each["name"] in ("scratch", "shm") else each | {"readOnly": True}
            for each in trainer["volumeMounts"]
        ],
        "securityContext": trainer["securityContext"],
    }
    container = merge(container, stated or {})
    cores = gpus or min(1, amount(trainer["resources"]["requests"].get("cpu", 1)))
    requests.for_a_server(
        container["resources"], cores, (1 + gpus) * GPU_PROCESS_BYTES if gpus else 0, namespace.bounds
    )
    pod["initContainers"] = [*pod.get("initContainers", ()), container]
