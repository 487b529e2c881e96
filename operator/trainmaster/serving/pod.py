"""The pod that serves a job's result with vLLM."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainmaster.api.base import Json
from trainmaster.api.job import TrainingJob
from trainmaster.api.placement import Gpu
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.site import GPU_RESOURCE, ClusterDefaults
from trainmaster.api.spec import Spec
from trainmaster.rendering import affinity
from trainmaster.rendering.containers import USER_ID, as_env, literal, restricted, trainer_in
from trainmaster.rendering.devices import Devices, find_devices, stated_template
from trainmaster.rendering.identity import identity_labels
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.volumes import SCRATCH
from trainmaster.serving.files import Files
from trainmaster.serving.result import MOST_LORA_RANK, result_to_serve
from trainmaster.serving.sizing import CPU_CACHE_GIB, gpus_to_serve, server_resources

PORT = 8000
_IDS = ("runAsUser", "runAsGroup", "fsGroup", "supplementalGroups")
_WHERE_THE_GPUS_ARE = ("nodeSelector", "tolerations", "runtimeClassName")
_FOR_THE_HUB = ("hf_", "http_proxy", "https_proxy", "no_proxy", "ssl_cert_", "requests_ca_bundle")
# The rank and the base's commit are settled in training, so they are read from the adapter itself.
_WITH_ADAPTER = f"""\
import json, os, sys
folder, *command = sys.argv[1:]
adapter = json.load(open(folder + "/adapter_config.json"))
rank = max([adapter["r"], *(adapter.get("rank_pattern") or {{}}).values()])
command.append("--max-lora-rank=%d" % min(n for n in (8, 16, 32, 64, 128, 256, 320, {MOST_LORA_RANK}) if n >= rank))
command += ["--revision=" + adapter["revision"]] if adapter.get("revision") else []
os.execvp(command[0], command)
"""


@dataclass(frozen=True)
class Options:
    trainer_image: str  # which copies a model out of a bucket
    image: str | None = None
    gpus: int | None = None
    arguments: Sequence[str] = ()


@dataclass(frozen=True)
class ServerPod:
    spec: Json
    labels: dict[str, str]
    notes: list[str]


def _command(job: TrainingJob, files: Files, gpus: int) -> tuple[list[str], list[str]]:
    name, result = job.metadata.name, result_to_serve(job.spec)
    model = files.path_of(result.model, "model", "model.source" if result.adapter else "output.location")
    arguments = [model, f"--served-model-name={name}{'-base' * bool(result.adapter)}", f"--port={PORT}"]
    # The model's own limit may not fit the card. And a request must not make the server fetch a URL of the cluster.
    arguments += ["--max-model-len=auto", "--allowed-media-domains=none.invalid"]
    arguments += [f"--tensor-parallel-size={gpus}"] * (gpus > 1) + ["--runner=pooling"] * job.spec.kind.pools
    if not result.adapter:
        return ["vllm", "serve"], arguments
    adapter = files.path_of(result.adapter, "adapter", "output.location")
    arguments += ["--enable-lora", f"--lora-modules={json.dumps({'name': name, 'path': adapter})}"]
    # vLLM would take both from the base, and so lose the chat template and the stop tokens that were taught.
    arguments += [f"--tokenizer={adapter}", f"--generation-config={adapter}"]
    return ["python3", "-c", _WITH_ADAPTER, adapter, "vllm", "serve"], arguments


def _access(spec: Spec, prefixes: tuple[str, ...], own: dict[str, str]) -> Json:
    """The job's variables that begin so, and its Secrets, whose keys are not known here."""
    stated = [each.stated() for each in spec.env if each.name.lower().startswith(prefixes) and each.name not in own]
    sources = [each.stated() for each in spec.env_from if prefixes]
    return {"env": as_env(own) + stated} | ({"envFrom": sources} if sources else {})


def _probe(**settings: int) -> Json:
    return {"httpGet": {"path": "/health", "port": PORT}, "timeoutSeconds": 5} | settings


def _place(pod: Json, stated: Json, devices: Devices, gpus: int, site: ClusterDefaults) -> None:
    pod |= {key: stated[key] for key in _WHERE_THE_GPUS_ARE if key in stated}
    taint = {"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
    pod["tolerations"] = [taint, *site.tolerations, *pod.get("tolerations", ())]
    if required := [term for term in affinity.required_terms(stated) if term.get("matchExpressions")]:
        affinity.require(pod, [term["matchExpressions"] for term in required])
    affinity.require_card(pod, devices, site.gpu_label, queued=False)
    if devices.resource is None:
        pod["containers"][0]["resources"]["claims"] = trainer_in(stated)["resources"]["claims"]
        pod["resourceClaims"] = stated["resourceClaims"]
    elif gpus > 1 and "/mig-" in devices.resource:
        raise Failure(Reason.DOES_NOT_FIT, "spec.resources.gpu: NCCL cannot join MIG slices. Name a larger card.")


def server_pod(job: TrainingJob, site: ClusterDefaults, options: Options, container: str) -> ServerPod:
    devices, template = find_devices(job.spec, Namespace(site)), stated_template(job.spec, site)
    spec, files = devices.spec, Files(stated := template.get("spec", {}))
    gpus, note = gpus_to_serve(spec) if options.gpus is None else (options.gpus, None)
    if gpus and not spec.resources.gpu:
        with_gpu = spec.model_copy(update={"resources": spec.resources.model_copy(update={"gpu": Gpu()})})
        devices = replace(devices, spec=with_gpu, resource=GPU_RESOURCE)
    command, arguments = _command(job, files, gpus)

    home = {"HOME": SCRATCH, "TMPDIR": SCRATCH, "USER": "trainer"}
    variables = home | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    variables |= {} if files.uses_hub else {"HF_HUB_OFFLINE": "1"}
    variables |= {} if gpus else {"VLLM_CPU_KVCACHE_SPACE": str(CPU_CACHE_GIB), "NVIDIA_VISIBLE_DEVICES": "void"}
    scratch = {"name": "scratch", "mountPath": SCRATCH}
    server = {
        "name": container,
        "image": options.image or (site.vllm_image if gpus else site.vllm_image.replace("-openai:", "-openai-cpu:")),
        "command": literal(command),
        "args": literal([*arguments, *options.arguments]),
        **_access(spec, _FOR_THE_HUB if files.uses_hub else (), variables),
        "ports": [{"name": "http", "containerPort": PORT, "protocol": "TCP"}],
        "startupProbe": _probe(periodSeconds=5, failureThreshold=720),  # an hour, to download and compile
        "readinessProbe": _probe(periodSeconds=10),
        "livenessProbe": _probe(periodSeconds=30),
        "resources": server_resources(spec, gpus, devices.resource, files.uses_hub or bool(files.downloads)),
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, scratch, *files.mounts],
        "securityContext": restricted(),
    }
    keys = files.mounted_keys() if files.downloads else []
    ids = {key: value for key, value in stated.get("securityContext", {}).items() if key in _IDS and value}
    pod: Json = {
        "containers": [server],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            {"name": "scratch", "emptyDir": {}},
            *files.volumes.values(),
        ],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "securityContext": {"runAsNonRoot": True, "runAsUser": USER_ID, "runAsGroup": USER_ID}
        | ids
        | {"seccompProfile": {"type": "RuntimeDefault"}},
    }
    pod |= {key: stated[key] for key in ("imagePullSecrets",) if key in stated}
    if gpus:
        _place(pod, stated, devices, gpus, site)
    labels = {}
    if files.downloads:
        pod["initContainers"] = [
            {
                "name": "download",
                "image": spec.image or options.trainer_image,
                "command": literal(["python3", "-m", "trainmaster_trainer.tools.download", *files.downloads]),
                **_access(spec, ("",), home | {"NVIDIA_VISIBLE_DEVICES": "void"}),
                "volumeMounts": [scratch, *keys],
                "securityContext": restricted(),
            }
        ]
    if files.downloads or any("csi" in volume for volume in files.volumes.values()):
        pod |= {key: stated[key] for key in ("serviceAccountName",) if key in stated}
        labels = identity_labels(template)
    return ServerPod(pod, labels, [note] if note else [])
