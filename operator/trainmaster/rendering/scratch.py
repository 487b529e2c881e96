"""How much of its node's disk a training pod fills. The kubelet evicts first the pods that use more than they asked."""

from trainmaster.api.base import Json
from trainmaster.api.inputs import Model
from trainmaster.api.locations import BUCKET_SCHEMES, Location
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.api.units import amount
from trainmaster.planning.known_models import expected_shape
from trainmaster.planning.rollouts import syncs_adapters
from trainmaster.rendering.volumes import volume_holding

_STORED_BYTES = 2  # of a parameter: nearly all models are published in 16 bits
_SMALL_FILES = 2**30  # tokenizers, compiled kernels and logs
_HUB_CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME")  # the first that is set counts


def node_disk_bytes(spec: Spec, plan: Plan, pod: Json, has_model_cache: bool) -> float:
    """0 if nothing large is known to go there."""
    lands_on_disk = dict.fromkeys(BUCKET_SCHEMES, _is_node_disk(pod, "TMPDIR"))
    lands_on_disk["hf"] = _is_node_disk(pod, *_HUB_CACHE_VARIABLES)
    downloads = [(scheme, size) for scheme, size in _weights(spec, plan) if scheme in lands_on_disk]
    total: float
    if plan.download_bytes is not None and all(lands_on_disk[scheme] for scheme, _ in downloads):
        total = plan.download_bytes
    else:
        total = sum(
            size for scheme, size in downloads if lands_on_disk[scheme] and not (scheme == "hf" and has_model_cache)
        )
    if Location.parse(spec.output.location).is_in_bucket and _is_node_disk(pod, "TMPDIR"):
        # A save is staged before its upload, and the export is read back to be scored and published.
        export = _STORED_BYTES * (plan.parameters or 0) * spec.writes_whole_model
        total += max(amount(plan.checkpoint_size or 0) / (spec.resources.min_nodes or spec.resources.nodes), export)
    if spec.grpo and spec.grpo.uses_vllm and not syncs_adapters(spec):  # each version that vLLM may yet load
        total += (spec.grpo.rollouts.max_lag + 2) * _STORED_BYTES * (plan.parameters or 0)
    if plan.images and spec.training.vision == "frozen" and _is_node_disk(pod, "TMPDIR"):
        total += amount(spec.training.image_cache)
    return total and total + _SMALL_FILES


def _weights(spec: Spec, plan: Plan) -> list[tuple[str, int]]:
    """For each model that is loaded, the scheme of its location and its estimated size."""
    parameters = [(spec.model.source, plan.parameters)] if spec.model.source and spec.model.pretrained else []
    if spec.resident_model:
        shape = expected_shape(Model(source=(source := spec.resident_model.source)))
        parameters.append((source, shape.parameters if shape and shape.understood else None))
    elif spec.reference_model:
        parameters.append((spec.reference_model[1].source, plan.parameters))
    return [(Location.parse(source).scheme, _STORED_BYTES * (count or 0)) for source, count in parameters]


def _is_node_disk(pod: Json, *variables: str) -> bool:
    trainer = pod["containers"][0]
    values = {variable["name"]: variable.get("value") for variable in trainer["env"]}
    folder = next((values[name] for name in variables if values.get(name)), "/")
    holder = volume_holding(Location("", "", folder), trainer["volumeMounts"])
    volume = next((each for each in pod["volumes"] if each["name"] == holder), None)
    return volume is None or ("emptyDir" in volume and not volume["emptyDir"].get("medium"))
