"""How many GPUs a server needs, and what else its pod asks for."""

import math

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.api.units import format_bytes
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.known_models import expected_shape
from trainmaster.planning.needs import GPU_PROCESS_BYTES

CPU_CACHE_GIB = 2
_FOR_WEIGHTS = 0.75  # of a card. vLLM takes 90%, and needs the rest of that for keys and values


def _weight_bytes(spec: Spec) -> int | None:
    return 2 * shape.parameters if (shape := expected_shape(spec.model)) and shape.understood else None


def _mebibytes(size: float) -> str:
    """The API server warns of a fraction of a byte, as in 4.3Gi."""
    return f"{math.ceil(size / 2**20)}Mi"


def gpus_to_serve(spec: Spec) -> tuple[int, str | None]:
    """Of the job's own card. With a note if that is a guess."""
    if spec.resources.gpu is None:
        return 0, "The job has no GPUs, so this serves on CPU. --gpus 1 serves on a GPU."
    size, memory = _weight_bytes(spec), Hardware.stated(spec.resources).memory
    if not (size and memory):
        unknown = "card" if size else "model's size"
        return 1, f"The {unknown} is not known here, so this takes one GPU. --gpus asks for more."
    for count in (1, 2, 4, 8):
        if size <= _FOR_WEIGHTS * memory * count:
            return count, None
    raise Failure(
        Reason.DOES_NOT_FIT,
        f"spec.resources.gpu: the weights take {format_bytes(size)}, too much for 8 such cards. Name a larger one with "
        "--set resources.gpu.type=TYPE, or more of them with --gpus.",
    )


def server_resources(spec: Spec, gpus: int, resource: str | None, downloads: bool) -> Json:
    """Requests only: a limit that is too low would kill the server."""
    memory = (1 + gpus) * GPU_PROCESS_BYTES if gpus else (_weight_bytes(spec) or 0) + ((CPU_CACHE_GIB + 1) << 30)
    devices = {resource: gpus} if gpus and resource else {}
    requests = {"cpu": 1 + gpus, "memory": _mebibytes(memory)} | devices
    if downloads and (size := _weight_bytes(spec)):  # or the kubelet may evict the pod for filling its node's disk
        requests["ephemeral-storage"] = _mebibytes(1.1 * size)
    return {"requests": requests} | ({"limits": devices} if devices else {})
